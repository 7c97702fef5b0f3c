# /// witness
# python = "3.10"
# bad = ["transformers==4.33.3"]
# good = ["transformers==4.45.0"]
# helpers = ["torch==2.5.1", "numpy<2", "accelerate==0.26.1"]
# ///
"""Jobs of two epochs under EarlyStoppingCallback. The option to restore it is older, but its saved count was stale."""

from transformers import EarlyStoppingCallback
from transformers_job import trainer_on
from witness import Run, check


@check("the_run_ends_when_an_unbroken_one_would")
def jobs_of_two_epochs(run: Run) -> bool:
    done = 0
    for limit in (2, 4, 6, 8):
        trainer = trainer_on(
            [1],
            [EarlyStoppingCallback(early_stopping_patience=4)],
            num_train_epochs=limit,
            evaluation_strategy="epoch",
            save_strategy="epoch",
            load_best_model_at_end=True,
            prediction_loss_only=True,
        )
        trainer.args.restore_callback_states_from_checkpoint = True
        done = trainer.train(resume_from_checkpoint=done > 0).global_step
        if done < limit:
            break
    run.observe("epochs", done)
    return done != 5
