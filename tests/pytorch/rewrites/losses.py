"""Other losses on a wide head, written as users write them."""

import torch
import torch.nn.functional as F

from tests.pytorch.rewrites.case import CLASSES, LENGTH, Case, case, flat_cross_entropy, head
from tests.pytorch.rewrites.cross_entropy import CROSS_ENTROPY

OTHERS: dict[str, Case] = {}


def log_probabilities(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).squeeze(-1)


@case(OTHERS)
def masked_mean(t):
    each = flat_cross_entropy(head(t), t.labels, reduction="none")
    return (each * t.mask.flatten()).sum() / t.mask.sum()


@case(OTHERS)
def perplexity(t):
    return flat_cross_entropy(head(t), t.labels).exp()


@case(OTHERS)
def loss_returned_twice(t):
    loss = flat_cross_entropy(head(t), t.labels)
    return loss + t.x.square().mean(), loss


@case(OTHERS)
def two_heads(t):
    first = flat_cross_entropy(head(t), t.padded)
    return first + 0.3 * flat_cross_entropy(F.linear(t.other, t.w2), t.padded)


@case(OTHERS)
def soft_labels(t):
    return F.cross_entropy(head(t).flatten(0, 1), t.given.flatten(0, 1).softmax(-1))


@case(OTHERS)
def indexed_by_hand(t):
    scores = head(t).flatten(0, 1).log_softmax(-1)
    return -scores[torch.arange(len(scores)), t.labels.flatten()].mean()


@case(OTHERS)
def einsum_and_one_hot(t):
    scores = torch.einsum("btd,vd->btv", t.x, t.w).log_softmax(-1)
    return -(scores * F.one_hot(t.labels, CLASSES)).sum(-1).mean()


@case(OTHERS)
def learned_temperatures(t):
    return flat_cross_entropy(head(t) * t.temperature.exp() * t.by_position, t.labels)


@case(OTHERS)
def padded_vocabulary(t):
    return flat_cross_entropy(head(t)[..., :-20], t.labels % (CLASSES - 20))


@case(OTHERS)
def several_tokens_a_row(t):
    labels = torch.stack([t.labels, t.labels // 2], -1)[:, 1:] % (CLASSES // 2)
    return F.cross_entropy(head(t)[:, :-1].reshape(-1, CLASSES // 2), labels.flatten())


@case(OTHERS)
def distillation(t):
    student, teacher = head(t), F.linear(t.teacher_x, t.teacher_w)
    soft = F.kl_div((student / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean")
    return soft + flat_cross_entropy(student, t.padded)


@case(OTHERS)
def distillation_from_given_logits(t):
    student, teacher = head(t)[:, :-1].log_softmax(-1), t.given[:, 1:].log_softmax(-1)
    each = F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)
    return (each * t.mask[:, 1:]).mean()


@case(OTHERS)
def jensen_shannon(t):
    first, second = head(t).softmax(-1), F.linear(t.other, t.w2).softmax(-1)
    middle = ((first + second) / 2).log()
    return (first * (first.log() - middle) + second * (second.log() - middle)).sum(-1).mean()


@case(OTHERS)
def mean_squared_error(t):
    return F.mse_loss(F.linear(t.x, t.w, t.bias), t.given)


@case(OTHERS)
def robust_errors(t):
    scores = head(t)
    return F.l1_loss(scores, t.given) + F.huber_loss(scores, t.given)


@case(OTHERS, recomputes=True)
def euclidean_distance(t):
    return (head(t) - t.given).norm()


@case(OTHERS)
def mean_score(t):
    return F.linear(t.x, t.w, t.bias).mean()


@case(OTHERS)
def binary_cross_entropy(t):
    targets = (t.given > 1).float()
    return F.binary_cross_entropy_with_logits(head(t), targets, pos_weight=t.class_weights)


@case(OTHERS, tolerance=1e-4)
def flattened_binary_cross_entropy(t):
    return F.binary_cross_entropy(head(t).sigmoid().flatten(), t.given.sigmoid().flatten())


@case(OTHERS)
def focal(t):
    each = flat_cross_entropy(head(t), t.labels, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


@case(OTHERS)
def sigmoid_focal(t):
    scores, targets = head(t), (t.given > 1).float()
    each = F.binary_cross_entropy_with_logits(scores, targets, reduction="none")
    right = scores.sigmoid() * targets + (1 - scores.sigmoid()) * (1 - targets)
    return (each * (1 - right) ** 2).sum() / targets.sum()


def similarities(t):
    first, second = (F.normalize(side.flatten(0, 1), dim=-1) for side in (t.x, t.other))
    return t.temperature.exp() * first @ second.T


@case(OTHERS, length=80)
def contrastive(t):
    scores = similarities(t)
    return F.cross_entropy(scores, torch.arange(len(scores)))


@case(OTHERS, length=80)
def contrastive_with_itself(t):
    points = F.normalize(t.x.flatten(0, 1), dim=-1)
    scores = (points @ points.T).masked_fill(torch.eye(len(points), dtype=torch.bool), -torch.inf)
    return F.cross_entropy(scores, torch.arange(len(points)).roll(len(points) // 2))


@case(OTHERS, length=80)
def contrastive_by_diagonal(t):
    return -similarities(t).log_softmax(1).diagonal().mean()


@case(OTHERS, length=80, recomputes=True)
def contrastive_both_ways(t):
    scores = similarities(t)
    labels = torch.arange(len(scores))
    return (F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)) / 2


@case(OTHERS, length=80)
def pairwise_sigmoid(t):
    scores = similarities(t)
    return -F.logsigmoid((2 * torch.eye(len(scores)) - 1) * scores).sum() / len(scores)


@case(OTHERS)
def distances_to_prototypes(t):
    distances = (t.x.flatten(0, 1)[:, None, :2] - t.w[:160, :2]).square().sum(-1)
    return F.cross_entropy(-distances, t.labels.flatten() % 160)


@case(OTHERS, recomputes=True)
def preference(t):
    sums = (log_probabilities(head(t)[:, :-1], t.labels[:, 1:]) * t.mask[:, 1:]).sum(-1)
    chosen, rejected = sums.chunk(2)
    return -F.logsigmoid(0.02 * (chosen - rejected)).mean()


@case(OTHERS, batch=2, length=2 * LENGTH)
def preference_with_split_logits(t):
    chosen, rejected = head(t).chunk(2)
    margin = log_probabilities(chosen, t.labels[:1]).sum(-1)
    margin = margin - log_probabilities(rejected, t.labels[1:]).sum(-1)
    return -F.logsigmoid(0.02 * margin).mean()


@case(OTHERS)
def clipped_policy_gradient(t):
    with torch.no_grad():
        reference = log_probabilities(F.linear(t.teacher_x, t.teacher_w), t.labels)
    scores = head(t).log_softmax(-1)
    ratio = (scores.gather(-1, t.labels.unsqueeze(-1)).squeeze(-1) - reference).exp()
    entropy = -(scores.exp() * scores).sum(-1)
    return -(torch.minimum(ratio, ratio.clamp(0.8, 1.2)) * t.mask).mean() - 0.1 * entropy.mean()


@case(OTHERS)
def top_k_margin(t):
    logits = head(t)
    return (logits.topk(3).values.mean(-1) - logits.max(-1).values + logits[..., 7]).square().mean()


@case(OTHERS, recomputes=True)
def squared_mean(t):
    logits = head(t)
    return flat_cross_entropy(logits, t.labels) + logits.logsumexp(-1).mean().square()


@case(OTHERS, recomputes=True, tolerance=5e-3)
def float16(t):
    with torch.autocast("cpu", torch.float16):
        return flat_cross_entropy(head(t), t.labels)


CASES = CROSS_ENTROPY | OTHERS
