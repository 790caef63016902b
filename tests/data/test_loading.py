import multiprocessing
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from expcore import Data, UserError
from expcore.data.batches import IndexedSource
from expcore.data.datasets import check_data
from expcore.data.loader import BatchReader, LoaderOptions
from expcore.data.order import ComputedOrder, epoch_order
from expcore.util.ranks import Ranks

CPU = torch.device("cpu")


class Noise:
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.tensor([torch.rand(()).item(), np.random.rand(), random.random()], dtype=torch.float64)


def source_of(dataset, seed=0, batch_size=4, **options):
    return IndexedSource(Data(dataset), seed, batch_size, False, 1, Ranks(), LoaderOptions(CPU, **options))


def batches(dataset, seed=0, **options):
    return [each[0].batch for each in source_of(dataset, seed, **options).batches(1, 6)]


def test_a_source_with_another_batch_size_keeps_the_epochs_done_and_its_state_restores_that():
    old, new, resumed = (source_of(range(12), batch_size=size) for size in (2, 4, 4))
    new.keep_epochs(old.state_dict(), step=12)
    resumed.load_state_dict(new.state_dict())
    assert (old.epoch(13), resumed.epoch(13), resumed.last_step(3, None)) == (3, 3, 15)
    assert [resumed.ends_epoch(step) for step in (12, 13, 14, 15)] == [True, False, False, True]
    assert torch.equal(resumed.peek(13), epoch_order(0, 2, 12)[:4])


def test_augmentation_differs_by_example_epoch_and_seed_and_not_by_workers():
    alone = torch.cat(batches(Noise()))
    assert torch.equal(alone, torch.cat(batches(Noise(), workers=2)))
    assert torch.cat([alone, *batches(Noise(), seed=1)]).unique().numel() == 2 * 24 * 3
    assert not multiprocessing.active_children()


def test_each_epoch_is_another_permutation():
    first, second = torch.cat(batches(range(10))).split(10)
    assert sorted(first.tolist()) == sorted(second.tolist()) == list(range(10))
    assert not torch.equal(first, second)


@pytest.mark.parametrize("examples", [1, 2, 17, 1024, 10_001])
def test_a_computed_order_has_each_example_once(examples):
    order = ComputedOrder(0, 0, examples)
    parts = [order[start : start + 300] for start in range(0, examples, 300)]
    assert torch.cat(parts).sort().values.tolist() == list(range(examples))


def test_billions_of_examples_are_shuffled_evenly_and_anew_for_each_seed_and_epoch():
    size = 9 * 10**9
    source = source_of(range(size), batch_size=4096)
    first, next_epoch = source.peek(1), source.peek(source.steps_per_epoch + 1)
    assert first[:2].tolist() == [8509539210, 4689945442]  # Another order would change users' results.
    assert (first * 8 // size).bincount().tolist() == pytest.approx([512] * 8, abs=80)
    others = [first.roll(1), next_epoch, source_of(range(size), 1, 4096).peek(1), torch.arange(4096)]
    assert abs(np.corrcoef([first, *others])[0, 1:]).max() < 0.06
    assert len(source.peek(source.steps_per_epoch)) == size % 4096


def test_a_part_of_a_huge_tensor_is_not_listed():
    windows = TensorDataset(torch.ones(1).expand(9 * 10**9))
    assert source_of(Subset(windows, range(8 * 10**9))).peek(1)[0].tolist() == [1] * 4


@pytest.mark.parametrize("began_listed", [True, False])
def test_a_resume_keeps_the_kind_of_order_that_the_run_began_with(monkeypatch, began_listed):
    monkeypatch.setattr("expcore.data.batches.LONGEST_LIST", 100 if began_listed else 10)
    source, resumed = source_of(range(40)), source_of(range(40))
    state, batch = source.state_dict(), source.peek(3)
    assert torch.equal(batch, epoch_order(0, 0, 40)[8:12]) == began_listed
    monkeypatch.setattr("expcore.data.batches.LONGEST_LIST", 10)
    resumed.load_state_dict(state)
    assert torch.equal(resumed.peek(3), batch)
    assert resumed.state_dict() == state


def test_weighted_sampling_follows_the_weights():
    weights = torch.tensor([0.0, 1.0, 3.0]).repeat(2000)
    drawn = epoch_order(0, 0, 6000, weights)
    assert (torch.bincount(drawn % 3) / 6000).tolist() == pytest.approx([0, 0.25, 0.75], abs=0.02)
    assert (drawn % 3).min() == 1


class Doubling(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * each for each in super().__getitem__(index))


TENSORS = torch.arange(40.0).view(20, 2), torch.arange(20)


@pytest.mark.parametrize(
    "dataset",
    [
        TensorDataset(*(each[:12] for each in TENSORS)),
        Subset(Subset(TensorDataset(*TENSORS), range(19, 2, -1)), [*range(11), -1]),
        Doubling(*(each[:12] for each in TENSORS)),
        Subset(Doubling(*TENSORS), range(12)),
    ],
)
def test_slicing_gives_what_the_examples_give(dataset):
    torch.testing.assert_close(batches(dataset), batches(dataset, slice_tensors=False), rtol=0, atol=0)


@pytest.mark.parametrize("length", [1, 2, 5, 12])
def test_ranks_and_micro_batches_hold_each_example_once(length):
    shares = [BatchReader(None, None, 0, "data", 2, rank, 3).parts(list(range(length))) for rank in range(3)]
    assert [index for share in shares for part, count in share if count for index in part] == list(
        range(length)
    )
    assert len({len(share) for share in shares}) == 1
    assert all(part for share in shares for part, _ in share)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Data(DataLoader([1])), "train split is a DataLoader"),
        (Data([1], val=[]), "val split is empty"),
        (Data([1], test={"val": [1]}), "names a test set 'val'"),
        (Data([1, 2], weights=torch.ones(3)), "for each of the 2"),
        (Data([1, 2], weights=torch.zeros(2)), "not all 0"),
    ],
)
def test_unusable_data(data, message):
    with pytest.raises(UserError, match=message):
        check_data(data, "mine")
