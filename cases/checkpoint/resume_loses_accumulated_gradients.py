# /// witness
# python = "3.10"
# bad = ["transformers==4.33.3"]
# helpers = ["torch==2.5.1", "numpy<2", "accelerate==0.26.1"]
# ///
"""Two epochs of three batches in windows of two: unbroken, and again from the first epoch's checkpoint."""

from transformers_job import trainer_on
from witness import Run, check


def final_weight(checkpoint: str | None) -> float:
    trainer = trainer_on(
        [1, 2, 4], per_device_train_batch_size=1, gradient_accumulation_steps=2, num_train_epochs=2, save_strategy="epoch"
    )
    trainer.train(resume_from_checkpoint=checkpoint)
    return trainer.model.scripted.w.item()


@check("the_open_window_goes_on")
def resumed_inside_a_window(run: Run) -> bool:
    assert final_weight(None) == -4
    weight = final_weight("checkpoint-1")
    run.observe("weight after two steps", weight)
    return weight != -4
