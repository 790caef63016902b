import pytest
import torch
from torch import nn

from expcore import Run, UserError
from expcore.checkpoint.states import restore, state_of

KINDS = {
    "fused Adam": lambda parameters: torch.optim.Adam(parameters, fused=True),
    "SGD": lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
    "NAdam": torch.optim.NAdam,
    "Adafactor": torch.optim.Adafactor,
    "LBFGS": torch.optim.LBFGS,
}


def stepped(kind, width):
    model = nn.Linear(3, width)
    optimizer = KINDS[kind](model.parameters())

    def closure():
        optimizer.zero_grad()
        (loss := model(torch.ones(1, 3)).square().sum()).backward()
        return loss

    optimizer.step(closure)
    return optimizer


@pytest.mark.parametrize("kind", KINDS)
def test_a_state_for_other_shapes_is_refused_and_not_loaded(tmp_path, kind):
    with Run(tmp_path / "run") as run:
        run.track(optimizer=stepped(kind, 2))
        run.save(1)
    wider, message = KINDS[kind](nn.Linear(3, 5).parameters()), r"shape \(5, 3\).* one of \(2, 3\)"
    with Run(tmp_path / "run", resume=True) as run:
        run.load(optimizer=stepped(kind, 2))
        with pytest.raises(UserError, match=message):
            run.load(optimizer=wider)
        with pytest.raises(UserError, match=message):
            run.track(optimizer=wider)
    assert not wider.state


@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_with_no_record_of_shapes_is_judged_by_its_state(kind):
    state = state_of(stepped(kind, 2))
    restore("optimizer", stepped(kind, 2), state, strict=True, source="a file")
    if kind != "LBFGS":  # Its state is flat, and its own step refuses one of another length.
        with pytest.raises(UserError, match=r"shape \(5, 3\).* one of \(2, 3\)"):
            restore("optimizer", stepped(kind, 5), state, strict=True, source="a file")
