"""A plain script, with no DVC. Stop it in any way, and --resume ends where it would have ended."""

import argparse
from pathlib import Path

import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

from expcore import Run, build


def train(run: Run) -> None:
    config = run.config
    inputs = torch.randn(1024, 8)
    targets = inputs @ torch.arange(8.0)[:, None] + 0.1 * torch.randn(1024, 1)
    model = build(config.model).to(run.device)
    optimizer = build(config.optimizer, model.parameters())
    run.track(model=model, optimizer=optimizer)

    examples = TensorDataset(inputs, targets)
    for batch, wanted in run.batches(examples, batch_size=config.batch_size, steps=config.steps):
        optimizer.zero_grad()
        loss = functional.mse_loss(model(batch), wanted)
        loss.backward()
        optimizer.step()
        run.log_scalars({"loss": loss})
    run.save_stats("weights", model.state_dict())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="such as optimizer.params.lr=0.1")
    parser.add_argument("--folder", default="scratch/{time}")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument("--replace", action="store_true")
    args = parser.parse_args()
    with Run(
        args.folder,
        config=Path(__file__).with_name("config.yaml"),
        overrides=args.overrides,
        resume=args.resume,
        replace=args.replace,
        runtime={"checkpoint_steps": 500},
    ) as run:
        train(run)


if __name__ == "__main__":
    main()
