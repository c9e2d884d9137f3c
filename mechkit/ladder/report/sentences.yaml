# The words of each rung. A study takes those of `any`, and then those of each trait that it has,
# in the order of this file.
any:
  1:
    question: Does {cause} change the model's preference between the answers?
    shown: "{target} changes the preference between the answers"
    unshown: "{cause} changes the preference between the answers"
    limit: A change in the answers is behaviour only. It is no evidence of a mechanism or of a lasting regime.
  2:
    question: Is it what the prompt says that helps, and not its length or wording?
    shown: "{target} improves the answers beyond its controls"
    unshown: it does better than its controls
    limit: Only the controls in the study are ruled out. Another control might explain the gain.
  3:
    question: Do the model's activations show where it will succeed?
    shown: activations predict where it succeeds
    unshown: activations predict where it succeeds
    limit: A probe shows that information is there. It does not show that the model uses it, or that {cause} put it there.
  4:
    question: Does that hold on material that the probe never saw?
    shown: activations predict where it succeeds (on unseen material too)
    unshown: the prediction carries over to unseen material
    limit: The probe was tried only on the families, paraphrases and models that the study gives.
  5:
    question: Does editing the activations correct failures?
    shown: editing them corrects failures
    unshown: editing activations corrects failures
    limit: An edit that corrects failures need not be how the unedited model works, nor the only edit that would.
  6:
    question: Does that edit leave other skills alone?
    shown: editing them corrects failures at no great cost to other skills
    unshown: the edit spares other skills
    limit: The other skills are easy forced choices. The edit may harm harder tasks or free text.

margin:
  2:
    shown: "{target} widens the margin of the right answers beyond its controls (though accuracy does not clearly rise)"

text:
  1:
    question: Does {cause} change how the replies score on {outcome}?
    shown: "{target} changes how the replies score on {outcome}"
    unshown: "{cause} changes how the replies score on {outcome}"
    limit: The score is that of one scorer, on the start of each greedy reply. Read some replies to see that it measures what is meant.
  2:
    question: Is it what the prompt says that raises the score, and not its wording or longer replies?
    shown: "{target} raises the score {outcome} beyond its controls"
  3:
    question: Do the activations show beforehand which replies will count as {outcome}?
    shown: activations predict which replies count as that
    unshown: activations predict which replies count as {outcome}
  4:
    shown: activations predict which replies count as that (on unseen material too)
  5:
    question: Does editing the activations make more replies count as {outcome}?
    shown: editing them brings more such replies
    unshown: editing activations brings more such replies
  6:
    shown: editing them brings more such replies at no great cost to other skills

model:
  2:
    question: Does it beat other changes of the weights, and a mere shift toward some answers?
  3:
    question: Do the changed model's activations show where it will succeed?
  5:
    question: Does the change in activations, added to the base model, correct its failures?
    shown: adding the change in activations to the base model corrects its failures
    unshown: the change in activations corrects the base model's failures
  6:
    shown: adding the change in activations to the base model corrects its failures at no great cost to other skills

model text:
  2:
    question: Does it beat other changes of the weights, and not only by longer replies?

concept:
  1:
    question: Does the model's preference between the answers follow {label}?
    shown: the model's preference between the answers follows {label}
    unshown: its preference between the answers follows {label}
    limit: A preference can follow the label while the model still gives one answer to all. It may also follow something else that goes with the label in these items.
  2:
    question: Does it, however the question is asked?
    shown: the model's preference between the answers follows {label} (however it is asked)
    unshown: it does so however it is asked
    limit: Only the wordings and answer words in the study were tried.
  3:
    question: Can {label} be read from the activations?
    shown: "{label} can be read from the activations"
    unshown: "{label} can be read from the activations better than from the text alone"
    limit: A probe shows that information is there. It does not show that the model uses it.
  4:
    shown: "{label} can be read from the activations (on unseen material too)"
    unshown: the probe carries over to unseen material
  5:
    question: Does moving an item to the other label, along the probe, flip its answer?
    shown: moving items along that direction flips their answers both ways
    unshown: the model uses that direction
    limit: The direction is used for this question. It may stand for something narrower than the concept.
  6:
    question: Does that move leave other skills alone?
    shown: moving items along that direction flips their answers both ways at no great cost to other skills

disrupts:
  5:
    question: Does taking a direction out of the activations undo the successes?
    shown: taking one direction out of them undoes successes
    unshown: the successes need the direction that was taken out
    limit: A direction that successes need may carry something that many tasks need. Rung 6 looks for that.
  6:
    question: Is that more than plain damage, so that other skills survive?
    shown: taking one direction out of them undoes successes and spares other skills
    unshown: that is more than plain damage

disrupts text:
  5:
    question: Does taking a direction out of the activations leave fewer replies that count as {outcome}?
    shown: taking one direction out of them leaves fewer such replies
    unshown: such replies need the direction that was taken out
  6:
    shown: taking one direction out of them leaves fewer such replies and spares other skills
