"""The mark beside a host-bound figure. It imports nothing, since a search must start quickly."""


def marked(figure: str, host_bound: bool, lang: str = "en") -> str:
    return f"{figure} {'受主机限制' if lang == 'zh' else 'host-bound'}" if host_bound else figure


def legend(lang: str = "en") -> str:
    if lang == "zh":
        return "“受主机限制”表示 GPU 在等待主机下发任务，该数值更多反映 Python 和 kernel 启动的开销，而不是 GPU 本身。"
    return (
        "“Host-bound” means that the GPU was waiting for the host to launch work, "
        "so the figure measures Python and launches more than the GPU."
    )
