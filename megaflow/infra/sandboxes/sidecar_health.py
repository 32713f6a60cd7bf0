"""What both runtimes do and say while they wait for a sidecar."""

from megaflow.infra.sandboxes import ImageUnavailable


def poll_pause(waited: float) -> float:
    return min(0.1 + waited / 20, 1)


def failed_check(output: str) -> str:
    return f"failed its health check: {' '.join(output.split())[-300:]}".removesuffix(": ")


def not_ready(name: str, problem: str, log: str) -> ImageUnavailable:
    said = " ".join(log.split())[-500:]
    return ImageUnavailable(f"the sidecar {name} {problem}" + (f"; its log ends: {said}" if said else ""))
