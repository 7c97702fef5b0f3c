# /// witness
# python = "3.10"
# bad = ["transformers==4.33.3"]
# helpers = ["torch==2.5.1", "numpy<2", "accelerate==0.26.1"]
# ///
"""The Trainer of transformers, which skips data as the report's example script does. That script is in no release."""

from transformers_job import trainer_on
from witness import Run, check


@check("each_row_is_used_once")
def resumed_at_twice_the_size(run: Run) -> bool:
    first = trainer_on(range(16), per_device_train_batch_size=2, max_steps=2, save_steps=2)
    first.train()
    second = trainer_on(range(16), per_device_train_batch_size=4, num_train_epochs=1)
    second.train(resume_from_checkpoint=True)
    uses = [(first.model.rows_seen + second.model.rows_seen).count(row) for row in range(16)]
    run.observe("uses of each row", uses)
    return uses != [1] * 16
