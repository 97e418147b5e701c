"""What the name of a script's number says: whether it is a result at all, which way is better, and how it ranks."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import Literal

from gpuexp.units import meaning_of

Direction = Literal["higher", "lower"]
Axis = Literal["step", "epoch"]
Phase = Literal["train", "val", "test"]
BEST = ".best"
MAX_KEY_CHARS = 200


class Kind(Enum):
    QUALITY = auto()  # An accuracy or an error rate.
    LOSS = auto()
    RATE = auto()
    TIME = auto()
    OTHER = auto()


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_HIGHER = _set("""acc accs accuracy accuracies f1 auc auroc auprc precision recall map ap iou miou dice bleu rouge
    rougel rougelsum meteor psnr ssim ndcg mrr em match r2 reward rewards pass correlation pearson spearman mcc""")
_LOWER = _set("error err perplexity ppl mse mae rmse mape wer cer fid lpips bpb bpc")
_LOSSES = _set("loss losses nll")
_RATES = _set("throughput tflops gflops tflop gflop fps qps tps rps gbps bandwidth speedup speed mfu goodput")
_TIMES = _set("time runtime latency latencies elapsed duration took seconds sec secs ms us µs ns ttft tpot itl e2el")
# After one of these, an earlier word no longer says what the number is, as in `loss_scale`.
_OTHER_THINGS = _set("scale weight coef count threshold size type fn interval limit len length bytes memory mem code")
_SPREADS = _set("std stddev stdev stderr var variance cv sem 标准差")
# These come after others of their kind: halves of a result, estimates, and what a result is compared with.
_MINOR = _set("precision recall cpu est initial init before baseline random target expected")
_QUALIFIER = re.compile(r"mean|avg|average|median|min|max|best|last|final|total|value|percentiles?|p?\d+")
_CHINESE: tuple[tuple[str, Kind, Direction], ...] = (
    ("吞吐|带宽|加速比|速度|算力|/秒", Kind.RATE, "higher"),
    ("延迟|耗时|时延|用时|时间|毫秒", Kind.TIME, "lower"),
    ("损失", Kind.LOSS, "lower"),
    ("困惑度|误差|错误率", Kind.QUALITY, "lower"),
    ("准确率|正确率|精确率|召回率|精度", Kind.QUALITY, "higher"),
)
_PER_SECOND = re.compile(r"(/|per[_ ])(s|sec|second)(?![a-z])")
_PHASES: dict[str, Phase] = {
    **dict.fromkeys(("train", "training", "trn", "训练", "训练集"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validating", "dev", "验证", "验证集"), "val"),
    **dict.fromkeys(("eval", "evaluation", "evaluating", "评估"), "val"),
    **dict.fromkeys(("test", "testing", "测试", "测试集"), "test"),
}
# The finest first.
_STEPS = "global_step step iter iteration it update num_updates 步数 步 迭代 episode steps iters iterations".split()  # noqa: SIM905
_EPOCHS = ["epoch", "ep", "轮次", "轮", "round", "epochs"]
_COUNTERS = _set("""timestamp date batch_idx idx index id v_num eta remaining rank local_rank pid fold trial hp_metric
    best_global_step num_input_tokens_seen current_step current_epoch micro_step total_timesteps consumed_samples
    consumed_tokens""")
_SETTING = re.compile(
    r"""lr(_.*)?|.*_lr|(.*_)?(learning_rate|batch_size|seed|weight_decay|dropout|pdrop|momentum)|batchsize|bs
    |(num|n|max|total|warmup|train|num_train|logging|save|eval|grad_acc|grad_accum)_(steps|iters|epochs|iterations)
    |(num|n)_(layers?|heads?|embd|workers|classes|gpus|threads|prompts|requests|warmup|shot|fewshot)|layers|heads
    |(hidden|vocab|block|world|img|image)_(size|dim)|d_model|(max_)?seq_len(gth)?|max_length|(input|output|sample)_len
    |gradient_accumulation_steps|grad_acc|grad_clip|max_grad_norm|warmup(_ratio)?|label_smoothing|beta[12]|timeout
    |top_[kp]|mixed_precision|request_rate|burstiness|max_concurrency|best_of|version|repetitions|学习率|批大小|批量大小|随机种子""",
    re.VERBOSE,
)
_SIZE = re.compile(
    r"""[mnkbhdlst]|(.*_)?(size|len|length|dim|ctx|batch|threads|gpus|workers|concurrency|tokens|elements|layers)
    |seq|seqlen|context|width|depth|rank|bits|tp|pp|dp|fold|.*(大小|长度|尺寸|规模|维度|批次|批量|层数|并发数?)""",
    re.VERBOSE,
)


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))[:MAX_KEY_CHARS]


@lru_cache(2**14)
def words(key: str) -> tuple[str, ...]:
    """Return a key's words in lower case, however the script separates them."""
    return tuple(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", key).lower()))


@lru_cache(2**14)
def own_name(key: str) -> str:
    """Return the end of a dotted path that names the number: `latency.p99` of `fp16.latency.p99`."""
    parts = key.split(".")
    at = len(parts) - 1
    while at and all(_QUALIFIER.fullmatch(word) or word in _PHASES or word in _SPREADS for word in words(parts[at])):
        at -= 1
    return ".".join(parts[at:])


def _plain(key: str) -> str:
    return "_".join(words(own_name(key).rpartition("/")[2]))


@lru_cache(2**14)
def meaning(key: str, unit: str = "") -> tuple[Kind, Direction | None]:
    """Return what a number measures, and which way is better. Its last telling word decides."""
    name = own_name(key)
    if is_setting(key) or is_counter(key):
        return Kind.OTHER, None
    known = meaning_of(name)
    if _PER_SECOND.search(f"{name} {unit}".lower()) or (known and known.is_timing and known.better == "higher"):
        return Kind.RATE, "higher"
    for word in reversed(words(f"{name} {unit.partition('/')[0]}")):
        stem = word if word in _HIGHER else word.rstrip("0123456789")
        if word in _OTHER_THINGS:
            break
        if stem in _HIGHER or stem in _LOWER or (stem == "top" and re.search(r"(?i)top[-_ ]?\d", name)):
            return Kind.QUALITY, "higher" if _LOWER.isdisjoint(words(name)) else "lower"
        if stem in _LOSSES:
            return Kind.LOSS, "lower"
        if stem in _RATES:
            return Kind.RATE, "higher"
        if stem in _TIMES or (word in ("s", "min", "h", "秒") and unit.partition("/")[0] == word):
            return Kind.TIME, "lower"
        if word in ("score", "metric", "得分"):
            rest = meaning("_".join(other for other in words(name) if other != word))
            return rest if rest[0] is not Kind.OTHER else (Kind.QUALITY, None)
    return next(
        ((kind, better) for text, kind, better in _CHINESE if re.search(text, f"{name} {unit}")), (Kind.OTHER, None)
    )


def is_measure(key: str, unit: str = "") -> bool:
    """Return whether the name or the unit alone shows that this is a result."""
    return meaning(key, unit)[0] is not Kind.OTHER or "peak" in words(key) or "峰值" in key


def is_quality(key: str) -> bool:
    """Return whether this says how good a model is, as an accuracy or a loss does."""
    return meaning(key)[0] in (Kind.QUALITY, Kind.LOSS)


def is_held_out(word: str) -> bool:
    return phase_of_word(word) in ("val", "test")


def in_phase(phase: str, key: str) -> str:
    """Return the key of an accuracy or a loss that was printed under a word such as `val`."""
    return f"{phase}_{key}" if phase and is_quality(key) and not phase_of(key) else key


def is_spread(key: str) -> bool:
    return not _SPREADS.isdisjoint(words(key))


def phase_of_word(word: str) -> Phase | None:
    return _PHASES.get(word.lower())


@lru_cache(2**14)
def phase_of(key: str) -> Phase | None:
    return next((_PHASES[it] for word in words(key) for it in (word, word[:2]) if it in _PHASES), None)


def without_phase(key: str) -> str:
    """Return what `train/loss`, `val_loss` and `fp16.loss` share."""
    name = re.sub("^(训练|验证|测试)集?", "", own_name(key))
    left = [word for word in words(name) if word not in _PHASES and word not in ("epoch", "step", "avg", "average")]
    return "_".join(left) or name


@lru_cache(2**14)
def identity(key: str) -> tuple[str, ...]:
    """Return what two writers' names for one series share, such as `Loss/train`, `train_loss` and `loss`."""
    return tuple(sorted(word for word in (_PHASES.get(word, word) for word in words(key)) if word != "train"))


@lru_cache(2**14)
def axis_of(name: str) -> Axis | None:
    plain = _plain(name)
    return "step" if plain in _STEPS else "epoch" if plain in _EPOCHS else None


def axis_among(names: list[str], axis: Axis) -> str | None:
    order = _STEPS if axis == "step" else _EPOCHS
    # W&B counts the calls of `log` as `_step`, so the script's own count comes first.
    found = [(name == "_step", order.index(_plain(name)), name) for name in names if axis_of(name) == axis]
    return min(found)[2] if found else None


def is_total(name: str) -> bool:
    """Return whether a counter is named in the plural, which more often says how many than which."""
    return axis_of(name) is not None and name.lower().endswith("s")


@lru_cache(2**14)
def is_counter(key: str) -> bool:
    return bool(axis_of(key)) or _plain(key) in _COUNTERS or key.startswith(("_runtime", "_wandb", "Unnamed: "))


@lru_cache(2**14)
def is_setting(key: str) -> bool:
    """Return whether the name is that of a hyperparameter."""
    is_named = _SETTING.fullmatch(_plain(key)) or own_name(key).startswith(("lr/", "learning_rate/"))
    return bool(is_named) and _LOSSES.isdisjoint(words(own_name(key)))


def is_size(name: str) -> bool:
    """Return whether a column says what a row was measured at."""
    bare = re.sub(r" ?[(（\[].*", "", name)
    return is_setting(bare) or (bool(_SIZE.fullmatch(_plain(bare))) and not is_measure(name))


def is_aside(key: str) -> bool:
    """Return whether a trainer logs this about itself, as with the speed of its evaluations."""
    return (meaning(key)[0] in (Kind.RATE, Kind.TIME) and words(key)[:1] == ("eval",)) or "flos" in words(key)


def rank(key: str, unit: str = "") -> tuple[int, bool, bool]:
    """Sort findings as a paper would: held-out quality, then loss, throughput and latency, then the rest."""
    kind, phase, named = meaning(key, unit)[0], phase_of(key), words(key)
    phase = "val" if not phase and key.startswith("metrics/") and key.endswith(")") else phase  # Ultralytics
    is_item = key.rpartition(".")[2].isdigit() and "@" not in key
    if is_spread(key) or is_item or is_aside(key) or named[-2:] == ("grad", "norm"):
        place = 9
    elif kind in (Kind.QUALITY, Kind.LOSS) and phase in ("val", "test"):
        place = (0 if kind is Kind.QUALITY else 2) + (phase == "val")
    else:
        places = {Kind.QUALITY: 6 if phase else 4, Kind.LOSS: 5, Kind.RATE: 6, Kind.TIME: 7, Kind.OTHER: 8}
        place = places[kind]
    is_minor = named[-1:] == ("step",) or not _MINOR.isdisjoint(named)  # One step is noisier than its epoch.
    return place, is_minor, not is_measure(key)
