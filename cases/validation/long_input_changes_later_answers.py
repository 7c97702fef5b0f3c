# /// witness
# python = "3.10"
# bad = ["transformers==4.31.0"]
# good = ["transformers==4.43.2"]
# helpers = ["torch==2.5.1", "numpy<2"]
# ///
"""Llama's rotary embedding under dynamic scaling, on a short input and a long one in turn. 4.43.0 cannot build it."""

import torch
import transformers
from witness import Run, check

# Between the two releases, the configuration and the embedding's arguments changed.
IS_OLD = transformers.__version__ < "4.43"


def last_sine(rotary: torch.nn.Module, length: int) -> float:
    _, sines = rotary(torch.zeros(1), length if IS_OLD else torch.arange(length).unsqueeze(0))
    return sines[..., -1, 1].item()


@check("an_evaluation_leaves_no_trace")
def short_then_long_twice(run: Run) -> bool:
    config = transformers.LlamaConfig(
        vocab_size=4,
        hidden_size=4,
        intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=4,
        rope_scaling={"type": "dynamic", "factor": 2.0},
    )
    rotary = transformers.LlamaModel(config).eval().layers[0].self_attn.rotary_emb
    short_answers = []
    for time in ("first", "second"):
        short_answers.append(last_sine(rotary, 3))
        run.observe(f"{time} short answer", short_answers[-1], relative=1e-5)
        run.observe(f"{time} long answer", last_sine(rotary, 8), relative=1e-5)
    return short_answers[0] != short_answers[1]
