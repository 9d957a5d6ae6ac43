"""DeepSpeed's ZeRO on two CPU ranks, under ``LoopGuard`` and in Hugging Face's Trainer."""

import os
from contextlib import nullcontext

import torch
from torch import nn

from gradguard import BrokenGradientError, LoopGuard
from tests.helpers import Apply, batches, bits
from tests.hosts import loops
from tests.ranks.launch import RANK, Scenarios

scenario = SCENARIOS = Scenarios(__spec__.name, ranks=2)
EACH = {"every_n_steps": 1, "on_failure": "warn", "evidence": False}


def config(stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 200, "stage3_param_persistence_threshold": 8}
    return {"zero_optimization": zero, "gradient_accumulation_steps": 2, "gradient_clipping": 0.5, **more}


def weights_of(model):
    return [bits(getattr(parameter, "ds_tensor", parameter)) for parameter in model.parameters()]


def in_a_loop(stage, model, options, count=4, **more):
    import deepspeed

    groups = [{"params": [p for p in model.parameters() if p.dim() == rank]} for rank in (1, 2)]
    settings = config(stage, train_micro_batch_size_per_gpu=16, **more)
    engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=settings)
    guard = None if options is None else LoopGuard(engine, optimizer, **options)
    with guard or nullcontext():
        for x, y in batches(count, seed=RANK):
            x = x.to(model.last.bias.dtype)
            engine.backward((guard.run(engine, x, y) if guard else engine(x, y))["loss"])
            engine.step()
    return guard


def in_a_trainer(stage, model, options, count=4):
    settings = config(stage, train_micro_batch_size_per_gpu="auto")
    arguments = {"gradient_accumulation_steps": 2, "max_grad_norm": 0.5, "per_device_train_batch_size": 8}
    return loops.transformers(model, options, deepspeed=settings, report_to=[], max_steps=count // 2, **arguments)


def sound_and_caught(host, stage, build=loops.Model, **more):
    host(stage, bare := build(), None, **more)
    reports = host(stage, guarded := build(), EACH, **more).reports
    assert weights_of(bare) == weights_of(guarded)
    assert len(reports) >= 2 and all(
        len(r.checked) == len(weights_of(bare)) and r and not r.problems for r in reports
    ), reports
    (report,) = host(stage, build(1 + RANK / 20), EACH | {"on_failure": "stop"}, count=2, **more).reports[:1]
    assert (report.culprit.module, report.rank) == ("middle", 1), report


for host in (in_a_loop, in_a_trainer):
    for stage in (1, 2, 3):
        SCENARIOS[f"stage_{stage}_{host.__name__}"] = lambda host=host, stage=stage: sound_and_caught(host, stage)


@scenario
def in_bfloat16_with_a_frozen_layer_and_shards_that_are_padded():
    def build(factor=1.0):
        model = loops.Model(factor)
        model.norm, model.last = nn.LayerNorm(32), nn.Linear(32, 5)
        model.drop = nn.Linear(32, 32).requires_grad_(False)
        return model

    for stage in (2, 3):
        in_a_loop(stage, bare := build(), None, bf16={"enabled": True})
        reports = in_a_loop(stage, guarded := build(), EACH, bf16={"enabled": True}).reports
        assert weights_of(bare) == weights_of(guarded) and reports and all(reports), reports
        assert in_a_loop(stage, build(1.05), EACH, 2, bf16={"enabled": True}).reports[0].culprit.module == "middle"


@scenario
def a_nan_between_checks_is_held_back():
    """With any other setting, DeepSpeed skips that update itself."""

    def spoiling(x):
        return x + (x - x).sqrt() if RANK and model.calls == 4 else x

    for stage in (1, 2):
        model = loops.Model(middle=Apply(spoiling))
        model.norm, unchecked = nn.LayerNorm(32), {"enabled": True, "check_grad_overflow": False}
        try:
            in_a_loop(stage, model, {"every_n_steps": 100, "evidence": False}, bf16=unchecked)
        except BrokenGradientError as error:
            assert "not finite" in str(error), error
            assert all(getattr(p, "ds_tensor", p).isfinite().all() for p in model.parameters())
        else:
            raise AssertionError("the run went on")


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    SCENARIOS.serve()
