"""scalar_reads in count_positive: a metric is read one element at a time."""

from training import MENDED, batch, model, train


def count_positive(scores):
    if MENDED:
        return (scores > 0).sum().item()
    count = 0
    for index in range(len(scores)):
        count += scores[index].item() > 0
    return count


def loss():
    output = model(batch)
    count_positive(output.detach()[:, :12].flatten())
    return output.square().mean()


train(loss)
