"""bergson's MAGIC beside `score --unroll`, on the same run, targets and retrainings.

    python -m benchmarks unrolling DATA WORK smol-chat-1 scores tenth
    python -m benchmarks magic WORK

bergson's trainer repeats the recorded run, and its backward pass gives the exact derivative of each target's final loss
with respect to each row's weight. The peers are installed into WORK/peers-venv. MAGIC's scores are saved in
WORK/smol-chat-1-unrolling/magic-TARGETS.npz, and a later run only prints the comparison.
"""

import argparse
import site
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from datasets import Dataset
from peft import PeftModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from benchmarks.peers.install import peers_python
from benchmarks.quality.retraining import CHAT, FROZEN_BLOCKS, SMOL
from benchmarks.quality.unrolling import Truth, folder_of
from benchmarks.support.frozen_blocks import cached_lower_blocks
from gradattr.collection.tokenizer import ModelTokenizer
from gradattr.config.data import RowOptions, TokenOptions
from gradattr.config.model import ModelOptions
from gradattr.data import IGNORED, open_rows
from gradattr.evaluation.lds import rank_correlations
from gradattr.training.record.run_record import RunRecord
from gradattr.training.record.steps import RecordedStep

SETTING = "smol-chat-1"


class MeanOfRowLosses(nn.Module):
    """The run's loss, on bergson's batches. As in our trainer, only the labelled tokens get logits."""

    def __init__(self, record: RunRecord) -> None:
        super().__init__()
        # The fused attention kernels have no second derivative.
        base = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, attn_implementation="eager")
        self.llama = PeftModel.from_pretrained(base, record.start, is_trainable=True, torch_device="cpu").eval()

    def forward(self, input_ids: Tensor, labels: Tensor, example_weight: Tensor | None = None, **_: Tensor) -> Tensor:
        hidden = self.llama.get_decoder()(input_ids=input_ids, use_cache=False).last_hidden_state[:, :-1]
        has_loss = labels[:, 1:] != IGNORED
        logits = self.llama.get_output_embeddings()(hidden[has_loss])
        token_losses = nn.functional.cross_entropy(logits, labels[:, 1:][has_loss], reduction="none")
        row_losses = torch.stack([losses.mean() for losses in token_losses.split(has_loss.sum(dim=1).tolist())])
        return (row_losses if example_weight is None else row_losses * example_weight).mean()


def as_dataset(sequences: list) -> Dataset:
    return Dataset.from_list([{"input_ids": item.ids.tolist(), "labels": item.labels.tolist()} for item in sequences])


def read_targets(file: Path, count: int) -> Dataset:
    tokenize = ModelTokenizer(ModelOptions(model=SMOL))
    with tokenize(open_rows(str(file), RowOptions()), TokenOptions(chat_format=CHAT)) as examples:
        return as_dataset([examples.sequences(row)[0] for row in range(count)])


def run_magic(record: RunRecord, steps: list[RecordedStep], targets: Dataset) -> dict[str, np.ndarray]:
    """Returns the scores as [rows, targets], the targets' final losses, and CPU seconds."""
    import torchopt
    from bergson.magic.cli import compute_per_query_magic_scores, compute_query_gradients
    from bergson.magic.config import MagicConfig
    from bergson.magic.data_stream import DataStream, Padding
    from bergson.magic.trainer import Trainer

    (group,) = record.optimizer["groups"]
    settings = {"betas": tuple(group["betas"]), "eps": group["eps"], "weight_decay": group["weight_decay"]}
    optimizer = torchopt.adamw(lambda count: steps[int(count)].rates[0], eps_root=MagicConfig.eps_root, **settings)
    sequences = [example.sequences[0] for step in steps for example in step.examples]
    stream, model = DataStream(as_dataset(sequences), len(steps[0].examples)), MeanOfRowLosses(record)
    with cached_lower_blocks(FROZEN_BLOCKS), tempfile.TemporaryDirectory() as scratch:
        with torch.no_grad():  # fills the cache, so that the times are for the upper blocks alone
            for batch in [*stream, *DataStream(targets, 1)]:
                model.llama.get_decoder()(input_ids=batch["input_ids"], use_cache=False)
        # Saving every step is bergson's quickest mode, because its backward pass then replays nothing.
        config, checkpoints = MagicConfig(run_path=scratch, save_mode="all"), f"{scratch}/checkpoints"
        trainer, state = Trainer.initialize(model, optimizer)
        start = time.process_time()
        state = trainer.train(state, stream, inplace=True, save_dir=checkpoints, save_mode=config.save_mode)
        trained = time.process_time()
        derivatives = compute_per_query_magic_scores(
            trainer, checkpoints, stream, state, model, targets, len(targets), config, 1, 0, Padding()
        )
        seconds = [trained - start, (time.process_time() - trained) / len(targets)]
        each_target = (DataStream(targets.select([number]), 1) for number in range(len(targets)))
        losses = [compute_query_gradients(state, model, target)[1] for target in each_target]
    # bergson's scores are in the order of training. Masking a row takes its weight from 1 to 0, hence the minus.
    rows = np.concatenate([batch.inputs["rows"] for step in steps for batch in step.batches])
    return {"scores": -derivatives.numpy()[np.argsort(rows)], "losses": np.array(losses), "seconds": np.array(seconds)}


def report(folder: Path, magic: dict[str, np.ndarray]) -> None:
    rows, count = magic["scores"].shape
    losses = np.load(folder / "scores/truth/all.npz")["losses"][:count]
    files = sorted(folder.glob("tenth-*/truth/subset-*.npz"))
    truth = Truth.read(files, rows, slice(count), losses)
    methods = {"unroll": np.load(folder / "scores/unroll.npy")[:, :count], "MAGIC": magic["scores"]}
    print(f"{SETTING}, a tenth masked in place, {len(files)} subsets and {count} targets:")
    for name, scores in methods.items():
        print(f"  {name:20}{truth.describe(scores, has_units=True)}")
    lds = rank_correlations({name: truth.is_masked_SR @ scores for name, scores in methods.items()}, truth.rise_ST)
    difference = lds["unroll"].minus(lds["MAGIC"]).estimate()
    print(f"  {'unroll - MAGIC':20}LDS {difference.value:.3f} ± {difference.high - difference.value:.3f}")
    gap, spread = np.abs(magic["losses"] - losses).max(), truth.rise_ST.std(axis=0, ddof=1).mean()
    print(f"bergson's final losses are within {gap:.1e} of the run's. Between subsets, a loss varies by {spread:.1e}.")
    training, per_target = magic["seconds"]
    print(f"bergson takes {training:.1f} CPU seconds to train, and {per_target:.1f} more for each target.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--targets", type=int, default=14, help="score this many of the first targets")
    given = parser.parse_args()
    folder = folder_of(given.work, SETTING)
    saved = folder / f"magic-{given.targets}.npz"
    if not saved.exists():
        record = RunRecord(folder / "scores/truth")
        steps = list(record.steps(record.step_count()))
        targets = read_targets(folder / "scores/targets.jsonl", given.targets)
        # The peers' environment has the same torch as this one, so bergson can be imported from it.
        site.addsitedir(str(next(peers_python(given.work).parents[1].glob("lib/python*/site-packages"))))
        np.savez(saved, **run_magic(record, steps, targets))
    report(folder, dict(np.load(saved)))


if __name__ == "__main__":
    main()
