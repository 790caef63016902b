import pytest
from torch.autograd.profiler import profile
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tests import zoo
from tests.training.driving import outcome, train_in


class Late(zoo.Classifier):
    """Two groups. One layer has no gradient at first, and none again later."""

    def objectives(self):
        groups = [
            {"params": self.model[:2].parameters(), "eps": 1e-3},
            {"params": self.model[2:].parameters()},
        ]
        return {"loss": (groups, self.loss)}

    def loss(self, batch):
        self.model[0].requires_grad_(3 <= self.step < 9 or self.step > 12)
        return super().loss(batch)


@pytest.mark.parametrize("name", ["Adam", "AdamW"])
@pytest.mark.parametrize(
    "params", [{}, {"weight_decay": 0.1, "amsgrad": True, "maximize": True, "betas": [0.5, 0.9]}]
)
@pytest.mark.parametrize(
    "scheduler", [None, {"target": "torch.optim.lr_scheduler.OneCycleLR", "params": {"max_lr": 0.1}}]
)
def test_adam_is_fused_by_default(tmp_path, name, params, scheduler):
    def trained(folder, **more):
        changes = {
            "task.target": f"{__name__}.Late",
            "optimizer": {"target": f"torch.optim.{name}", "params": params | more},
            "scheduler": scheduler,
        }
        return outcome(train_in(tmp_path / folder, changes).folder)

    assert trained("default") == trained("torch", fused=True)


def hooking_scheduler(optimizer):
    optimizer.register_step_post_hook(lambda *_: STEPS.append(None))
    return type("Still", (), {"step": lambda self: None})()


def wrapping_scheduler(optimizer):
    step = optimizer.step
    optimizer.step = lambda: (step(), STEPS.append(None))
    return type("Still", (), {"step": lambda self: None})()


STEPS = []


@pytest.mark.parametrize("scheduler", ["hooking_scheduler", "wrapping_scheduler"])
def test_a_hook_from_a_scheduler_of_the_users_sees_every_step(tmp_path, scheduler):
    STEPS.clear()
    run = train_in(tmp_path, {"scheduler": {"target": f"{__name__}.{scheduler}"}})
    assert len(STEPS) == run.step == 18


def test_a_hook_on_every_optimizer_sees_every_step(tmp_path):
    steps = []
    with register_optimizer_step_pre_hook(lambda *_: steps.append(None)):
        train_in(tmp_path)
    assert len(steps) == 18


def test_each_update_is_a_call_of_the_optimizers_step_method(tmp_path):
    with profile() as profiler:
        train_in(tmp_path, {"optimizer": {"target": "torch.optim.Adam"}})
    assert sum(event.name == "Optimizer.step#Adam.step" for event in profiler.function_events) == 18
