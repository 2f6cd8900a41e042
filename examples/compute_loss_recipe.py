"""Diagnostic Loss in a Trainer of any age, for stacks below the floor of `DiagnosticTrainer`.

Give it `data_collator=DiagnosticDataCollator(your_collator, tokenizer, "chest-xray")`. It keeps no state
between steps, so it cannot learn which findings the model reads, and the clause term stays off. Like the
cross-entropy of transformers 4.44, the loss is a mean of the micro-batches' means.
"""

from transformers import Trainer

from dloss_hf import diagnostic_loss


class RecipeTrainer(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.model_accepts_loss_kwargs = False  # Newer Trainers then divide by the accumulation steps too.

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        targets = inputs.pop("dloss_targets")
        outputs = model(**inputs)
        added = diagnostic_loss(outputs.logits, inputs["labels"], targets, self.data_collator.config)
        return (outputs.loss + added, outputs) if return_outputs else outputs.loss + added
