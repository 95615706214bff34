"""Cases whose result is not the mean of their microbatches' results."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.parity.case import Base, Case
from tests.parity.plain import CLASSES, VOCAB, WIDTH, residuals, table


class Classifier(Base):
    def __init__(self, outputs=CLASSES):
        super().__init__()
        self.body, self.head = residuals(), nn.Linear(WIDTH, outputs)

    def forward(self, x):
        return self.head(self.body(x))

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])


class Tagger(Classifier):
    def __init__(self):
        super().__init__(VOCAB)
        self.embed = nn.Embedding(VOCAB, WIDTH)

    def forward(self, ids):
        return super().forward(self.embed(ids))


def answers(rows, index):
    """Prompts carry no label. The first batch's answers are equally long, so it does not show the difference."""
    ids, labels = torch.randint(VOCAB, (2, rows, 10))
    prompt = torch.randint(1, 10, (rows, 1)) if index else torch.full((rows, 1), 4)
    if index == 1:
        prompt[0] = 10  # an answer that truncation removed
    return ids, labels.masked_fill(torch.arange(10) < prompt, -100)


class MaskedTokens(Tagger):
    """Supervised fine-tuning: a mean over the tokens that have a label. It logs their count, and the perplexity."""

    def loss(self, batch):
        loss = F.cross_entropy(self(batch[0]).flatten(0, 1), batch[1].flatten())
        self.log_dict({"tokens": (batch[1] >= 0).sum().float(), "perplexity": loss.exp()})
        return loss


class MaskedByHand(Tagger):
    """A mean over tokens written out, beside a term that is a mean over rows."""

    def loss(self, batch):
        logits, mask = self(batch[0]), batch[1] >= 0
        each = F.cross_entropy(logits.transpose(1, 2), batch[1].clamp(min=0), reduction="none")
        return (each * mask).sum() / mask.sum() + 0.02 * logits.logsumexp(-1).square().mean()


class ClassWeights(Classifier):
    """With class weights, torch divides by the weights of the batch's labels."""

    def loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1], weight=batch[0].new_tensor([0.1, 0.5, 1, 3, 9]))


class Summed(Classifier):
    def loss(self, batch):
        return 0.1 * F.cross_entropy(self(batch[0]), batch[1], reduction="sum")


class Contrastive(Classifier):
    """The other rows of the batch are the negatives."""

    def loss(self, batch):
        queries, keys = (F.normalize(self(view)) for view in batch)
        return F.cross_entropy(queries @ keys.T / 0.5, torch.arange(len(queries), device=self.device))


def views(rows, index):
    return torch.randn(rows, WIDTH), torch.randn(rows, WIDTH)


class RewardHalves(Classifier):
    """The batch's first half is the preferred answers, and its second half the rejected ones."""

    def loss(self, batch):
        chosen, rejected = self(batch)[:, 0].chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()


class TimeMajor(Tagger):
    """Tensors are (time, rows), as torch's recurrent layers take them."""

    def __init__(self):
        super().__init__()
        self.memory = nn.GRU(WIDTH, WIDTH)

    def loss(self, batch):
        logits = self.head(self.body(self.memory(self.embed(batch[0]))[0]))
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())


def sequences(rows, index):
    return tuple(torch.randint(VOCAB, (2, rows, 12)))


def transposed(batch):
    return tuple(field.T for field in batch)


class Returns(Classifier):
    """Validation returns a sum, a maximum, a length and a table, and keeps its predictions by batch index."""

    def on_validation_epoch_start(self):
        self.kept, self.returned = {}, []

    def validation_step(self, batch, batch_idx):
        logits = self(batch[0])
        self.kept[batch_idx] = guesses = logits.argmax(-1)
        return {
            "total": F.cross_entropy(logits, batch[1], reduction="sum"),
            "worst": logits.abs().max(),
            "width": batch[0].shape[1],
            "table": torch.bincount(batch[1] * CLASSES + guesses, minlength=CLASSES**2).view(CLASSES, CLASSES),
        }

    def on_validation_batch_end(self, outputs, batch, batch_idx):
        self.returned.append(outputs)

    def on_validation_epoch_end(self):
        self.seen = {name: sum(each[name] for each in self.returned) for name in ("total", "worst", "width")}
        self.seen["right"] = sum(each["table"].trace() for each in self.returned)
        self.seen["kept"] = sum(map(len, self.kept.values()))


class Picked(Classifier):
    def loss(self, batch):
        return -self(batch[0]).log_softmax(1)[torch.arange(len(batch[1]), device=self.device), batch[1]].mean()


class Mixup(Classifier):
    """Rows meet before the model."""

    def loss(self, batch):
        logits = self(0.7 * batch[0] + 0.3 * batch[0].flip(0))
        return 0.7 * F.cross_entropy(logits, batch[1]) + 0.3 * F.cross_entropy(logits, batch[1].flip(0))


class Decorrelated(Classifier):
    """A non-linear function of the batch's statistics."""

    def loss(self, batch):
        features = self.body(batch[0])
        centred = features - features.mean(0)
        return F.cross_entropy(self.head(features), batch[1]) + 0.01 * (centred.T @ centred).square().mean().sqrt()


class Prototypes(Classifier):
    """The second field is a table that happens to have as many rows as the batch."""

    def loss(self, batch):
        return (self(batch[0]) @ batch[1][:, :CLASSES].T).logsumexp(1).mean()


class Bags(Tagger):
    """A flat tensor with a varying number of items for each row."""

    def loss(self, batch):
        items, owners, labels = batch
        pooled = torch.zeros(len(labels), WIDTH, device=self.device).index_add(0, owners, self.embed(items))
        return F.cross_entropy(self.head(self.body(pooled)), labels)


def flattened(batch):
    ids, labels = batch[0], batch[1][:, -1] % CLASSES
    is_kept = torch.arange(ids.shape[1]) <= ids[:, :1] % 4
    return ids[is_kept], is_kept.nonzero()[:, 0], labels


class CarriedState(Tagger):
    """Each row's hidden state goes on to the next batch of the same size."""

    def __init__(self):
        super().__init__()
        self.memory, self.hidden = nn.GRU(WIDTH, WIDTH, batch_first=True), {}

    def loss(self, batch):
        states, hidden = self.memory(self.embed(batch[0]), self.hidden.get(len(batch[0])))
        self.hidden[len(batch[0])] = hidden.detach()
        return F.cross_entropy(self.head(self.body(states)).flatten(0, 1), batch[1].flatten())


class Counters(Classifier):
    def __init__(self):
        super().__init__()
        self.calls, self.rows, self.total, self.losses = 0, 0, 0.0, []

    def loss(self, batch):
        loss = super().loss(batch)
        self.calls += 1
        self.rows += len(batch[0])
        self.total += loss.item()
        self.losses.append(loss.detach())
        return loss

    def on_train_end(self):
        self.seen = {"calls": self.calls, "rows": self.rows, "total": self.total, "last": self.losses[-1]}


class LateContrast(Contrastive):
    """The rows first meet in a later batch, in the middle of a window of accumulation."""

    def training_step(self, batch, batch_idx):
        return self.loss(batch) if batch_idx else self(batch[0]).square().mean()


CASES = {
    "masked_tokens": Case(MaskedTokens, answers),
    "masked_by_hand": Case(MaskedByHand, answers),
    "class_weights": Case(ClassWeights, table),
    "summed": Case(Summed, table),
    "contrastive": Case(Contrastive, views),
    "reward_halves": Case(RewardHalves, views, arrange=torch.cat),
    "time_major": Case(TimeMajor, sequences, arrange=transposed),
    "returns": Case(Returns, table),
    "picked": Case(Picked, table),
    "mixup": Case(Mixup, table),
    "decorrelated": Case(Decorrelated, table),
    "prototypes": Case(Prototypes, views),
    "bags": Case(Bags, sequences, arrange=flattened),
    "carried_state": Case(CarriedState, sequences),
    "counters": Case(Counters, table),
    "late_contrast": Case(LateContrast, views, trainer={"accumulate_grad_batches": 2}),
}
