"""`mk.transfer`: does a probe fitted in one place still read the label in another?"""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mechkit.cache.activations import Activations
from mechkit.data import tell_framings
from mechkit.data.positions import check_same_mean
from mechkit.probes.design import Columns, Design, Question, plan
from mechkit.probes.domains import Domain, find_domains, shared_cells
from mechkit.probes.learner import Learner
from mechkit.probes.permutations import hardest
from mechkit.probes.sources import Layers, Positions, as_activations, choose_cells
from mechkit.probes.target import NotTestable, find_level
from mechkit.probes.transfer_result import Transfer
from mechkit.results import new_manifest
from mechkit.results.verbs import verb
from mechkit.runtime.progress import progress
from mechkit.stats import rank_p


@verb()
def transfer(
    acts: Activations | ArrayLike | Mapping[str, Activations | ArrayLike],
    label: Columns | None = None,
    *,
    across: str | None = None,
    train: str | Sequence[str] | None = None,
    align: bool = False,
    group: Columns | None = None,
    kind: str = "ridge",
    site: str | Sequence[str] | None = None,
    layers: Layers = "all",
    at: Positions | None = None,
    within: Columns | None = None,
    where: str | Sequence[str] = (),
    positive: object = None,
    continuous: bool | None = None,
    penalties: float | Sequence[float] | None = None,
    folds: int = 5,
    permutations: int | None = None,
    seed: int = 0,
    device: str | None = None,
) -> Transfer:
    """Test whether a probe fitted on one condition, data set, layer or model works on the others.

    A probe is fitted on each source, and scored on the held-out groups of every source. Each picks
    its cell and penalty on its own training rows.

    Args:
        acts: Activations by name (conditions, data sets, models); or one set, with `across`.
        label: As for `mk.probe`. Like `group` and `within`, it may be a mapping with the sources'
            names.
        across: Split one set of activations by "layer", "position" or a column.
        train: The sources to fit on. By default, all.
        align: Carry probes between models that saw the same prompts.
        group: The source items, which never cross a split.
        kind: The kind of probe, as for `mk.probe`.
        site: Only these of the captured sites.
        layers: Only these layers.
        at: Only these positions.
        within: Fit and score a probe inside each level of this.
        where: Rules for the rows to keep, such as "language=en".
        positive: Which of two classes is the positive one.
        continuous: Read the label as a quantity, or as classes. By default its values decide.
        penalties: The regularization strengths to choose among.
        folds: Of cross-validation.
        permutations: How many relabelings make the null. 0 gives no test.
        seed: Of the folds and the permutations.
        device: Where the probes are fitted.

    Notes:
        An item that was trained on in one source is not scored in another. `align` matches layers
        by relative depth, and carries the probe by a rotation that is fitted on the training rows,
        without labels. Each `p` is against probes of permuted labels too.

    Example:
        >>> rows = [{"prompt": f"The {n}{s}", "many": bool(s), "group": n}
        ...         for n in "dog cat bird king farmer pilot".split() for s in ("", "s")]
        >>> acts = mk.capture(model, rows, layers=[3, 4])
        >>> mk.transfer(acts, "many", across="layer", permutations=0).table["score"].tolist()
        [1.0, 1.0, 1.0, 1.0]
    """
    from mechkit.probes.transfer_folds import cross

    given = acts if isinstance(acts, Mapping) else {"acts": acts}
    sources = {str(name): as_activations(source) for name, source in given.items()}
    if not align:
        tell_framings(*(source.manifest for source in sources.values()))
    learner = Learner.of(
        kind, penalties=penalties, permutations=permutations, seed=seed, device=device
    )
    question = Question(
        label=label,
        group=group,
        within=within,
        where=where,
        positive=positive,
        continuous=continuous,
        folds=folds,
    ).with_default_group(sources.values(), across)
    cells = {name: choose_cells(source, site, layers, at) for name, source in sources.items()}
    means = [name for name in cells if any(cell[2] == "mean" for cell in cells[name])]
    check_same_mean(*(("mean", sources[name].manifest) for name in means))
    domains = find_domains(sources, cells, across, question)
    names = tuple(domain.name for domain in domains)
    asked = [train] if isinstance(train, str | int) else train or names
    homes = [domains[find_level(name, names, "source")] for name in dict.fromkeys(asked)]
    tried = [shared_cells(home, domains, align=align) for home in homes]

    # Layers and positions share one set of rows; anything else has its own part of the stack.
    stacked = domains[:1] if domains[0].axis else domains
    design = plan({d.name: d.acts for d in stacked}, [d.rows for d in stacked], question, learner)
    index = {domain: stacked.index(domain) if domain in stacked else 0 for domain in domains}
    _check_levels(design, index)

    with progress("Transferring cells", sum(map(len, tried))) as advance:
        crossings = [
            cross(home, held, index, design, learner, align=align, advance=advance)
            for home, held in zip(homes, tried, strict=True)
        ]

    rows = {domain: design.rows(source) for domain, source in index.items()}
    alike = {domain: design.too_alike(rows[domain]) for domain in domains}
    entries, runs = [], []
    for home, crossing in zip(homes, crossings, strict=True):
        for away, scores, values in zip(
            domains, crossing.scores, crossing.predictions, strict=True
        ):
            by_row = design.row_scores(values[:, : len(away.rows)], rows[away])
            if not np.ptp(design.labelings[0, rows[home]]):
                by_row[:] = np.nan  # with one class to learn from, chance would be no finding
            estimate = design.estimate(by_row, seed, rows[away]).values()
            entries.append([home.name, away.name, *crossing.cell, design.target.metric, *estimate])
            blocked = alike[home] or alike[away] or scores.shape[1] == 1
            runs.append(np.where(blocked, np.nan, scores))
    columns = ["train", "test", "site", "layer", "position", "metric", "score", "low", "high"]
    by_key = np.stack(runs, axis=-1)
    observed, nulls = by_key[0, 0], by_key[:, 1:]
    best = nulls[..., ~np.isnan(observed)].max(-1, initial=-np.inf)
    table = pd.DataFrame(entries, columns=columns).assign(
        p=rank_p(observed, hardest(nulls)), p_adjusted=rank_p(observed, hardest(best))
    )
    reasons = (design.untestable(rows[domain]) for domain in domains)
    untestable = next(
        (f'"{d.name}": {why}' for d, why in zip(domains, reasons, strict=True) if why), None
    )
    return Transfer(
        table=table,
        manifest=new_manifest(
            "transfer",
            across=across,
            align=align,
            **question.describe(),
            **learner.describe(),
            models={name: source.model for name, source in sources.items()},
            captures={name: source.manifest for name, source in sources.items()},
        ),
        target=design.target,
        predictions=np.stack([crossing.predictions for crossing in crossings]),
        n_groups=int(design.groups.max() + 1),
        untestable=untestable,
        unconverged=sum(crossing.unconverged for crossing in crossings),
    )


def _check_levels(design: Design, index: Mapping[Domain, int]) -> None:
    for domain, source in index.items():
        if missing := set(design.levels) - set(design.levels[design.rows(source)]):
            raise NotTestable(
                f'"{domain.name}" has no row of the level "{design.level_names[min(missing)]}", '
                "and each level needs its own probe. Drop that level with `where`."
            )
