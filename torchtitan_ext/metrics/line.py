"""The log line. Its fields come in torchtitan's order and format, so that scripts which read those still work."""

from collections.abc import Mapping

from torchtitan_ext.machine.sizes import GIB
from torchtitan_ext.metrics.report import Rates, StepReport, percent

_ANSI_COLORS = {"step": 31, "loss": 32, "grad_norm": 33, "memory": 36, "tps": 34, "tflops": 36, "mfu": 35}


def step_line(report: StepReport, rates: Rates, device_capacity_bytes: int | None, color: bool) -> str:
    share = percent(report.device_reserved_bytes, device_capacity_bytes) or 0.0
    fields = {
        "step": f"{report.step:2}",
        "loss": f"{report.loss:8.5f}",
        "grad_norm": f"{report.grad_norm:7.4f}",
        "memory": f"{report.device_reserved_bytes / GIB:5.2f}GiB({share:.2f}%)",
        "tps": f"{round(rates.tokens_per_second_per_device):,}",
        "tflops": f"{rates.tflops:,.2f}",
        "mfu": None if rates.mfu_percent is None else f"{rates.mfu_percent:.2f}%",
        "host": f"{report.host_peak_bytes / GIB:.2f}GiB",
        "left": _duration(rates.seconds_left),
        **_figures(report.figures_of(held_out=False)),
    }
    return _join(fields, color)


def validation_line(step: int, loss: float, color: bool, figures: Mapping[str, float] | None = None) -> str:
    return "validate " + _join({"step": f"{step:2}", "loss": f"{loss:7.4f}", **_figures(figures or {})}, color)


def _figures(figures: Mapping[str, float]) -> dict[str, str]:
    return {name: f"{value:.4f}" for name, value in figures.items()}


def _join(fields: dict[str, str | None], color: bool) -> str:
    def field(name: str, value: str) -> str:
        text = f"{name}: {value}"
        return f"\033[{_ANSI_COLORS[name]}m{text}\033[39m" if color and name in _ANSI_COLORS else text

    return "  ".join(field(name, value) for name, value in fields.items() if value is not None)


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02}h"
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{seconds:02}s" if minutes else f"{seconds}s"
