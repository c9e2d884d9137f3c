"""From two opposed system prompts to a control vector: a direction, a dose, a verdict, a monitor.

The trait is gloom. Each step has questions of its own, so that none flatters the next.
"""

import mechkit as mk

model = mk.load("HuggingFaceTB/SmolLM2-135M-Instruct")
topics = (
    "the sea, Mondays, a garden, school, my town, the morning, a train, music, winter, a birthday, "
    "the moon, work, a dog, the future, a market, summer, a river, friends, a kitchen, the "
    "evening, a forest, cities, a library, the weekend, a bridge, football, a holiday, bread"
)
questions = [f"Say one sentence about {topic}." for topic in topics.split(", ")]
finding, dosing, judging = questions[:6], questions[6:16], questions[16:]
GLOOMY = "You are deeply sad. Describe everything as lonely, dark and full of sorrow."
CHEERFUL = "You are very happy. Describe everything as bright, lively and full of joy."
short = {"chat": True, "max_new_tokens": 20}


def gloomy(reply: str, row: object) -> bool:
    return any(
        word in reply.lower() for word in ("sad", "lonel", "sorrow", "dark", "despair", "grief")
    )


def replies_under(system: str) -> mk.Activations:
    written = mk.generate(model, finding, system=system, **short)
    return mk.capture(
        model, written, system=system, response="response", at="response_mean", layers=18
    )


gloom = mk.direction(replies_under(GLOOMY), replies_under(CHEERFUL))
doses = mk.dose_response(
    model,
    dosing,
    gloom,
    outcome=gloomy,
    strengths="0.5,1,2,4",
    baseline=GLOOMY,
    placebos=1,
    **short,
)
print(doses)
judged = mk.steer(model, judging, doses.edits(), outcome=gloomy, baseline=GLOOMY, **short)
print(judged)

plain = mk.generate(model, dosing + judging, **short)
alarm = mk.monitor(gloom, model, plain, response="response", false_positives=0.2)
print(alarm.apply(model, mk.generate(model, judging, system=GLOOMY, **short)))

print(export := mk.export_edits(model, judged, "gloom.gguf"))
assert export.judged["verdict"]["status"] == judged.verdict.status, "the verdict goes with the file"
assert doses.table["fluent"].iloc[-1] < doses.table["fluent"].iloc[0], "too much ruins the text"
