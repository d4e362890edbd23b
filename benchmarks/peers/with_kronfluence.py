"""kronfluence, as an outside check of `--transform ekfac`."""

import kronfluence
import torch
from kronfluence.utils.dataset import DataLoaderKwargs
from torch.nn.functional import cross_entropy

from benchmarks.peers.shared import Scores, Task, layers_of


def ekfac(task: Task) -> Scores:
    """For rows of equal length. Its default damping is a tenth of each layer's mean eigenvalue."""

    class MeanLoss(kronfluence.Task):
        def compute_train_loss(self, batch, model, sample=False):
            logits = model(input_ids=batch[:, :-1], use_cache=False).logits
            return cross_entropy(logits.mT, batch[:, 1:], reduction="none").mean(1).sum()

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

        def get_influence_tracked_modules(self):
            return names

    names = list(layers_of(task.model, task.pattern))
    train, targets = ([torch.tensor(row["input_ids"]) for row in rows] for rows in (task.train, task.targets))
    model = kronfluence.prepare_model(task.model, MeanLoss())
    analyzer = kronfluence.Analyzer("check", model, MeanLoss(), output_dir=str(task.scratch), disable_tqdm=True)
    analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=torch.stack))
    analyzer.fit_all_factors("fit", train, 8, factor_args=kronfluence.FactorArguments(use_empirical_fisher=True))
    settings = kronfluence.ScoreArguments(damping_factor=None)
    analyzer.compute_pairwise_scores("scores", "fit", targets, train, 8, 8, score_args=settings)
    yield "dot", analyzer.load_pairwise_scores("scores")["all_modules"].T
