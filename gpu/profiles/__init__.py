"""What the simulator does differently to stand for one provider."""

from halfcheck.gpu.simulate import Profile

PROFILES = {"webgpu": Profile("webgpu"), "cuda": Profile("cuda")}


def cause_of_departure(device: str, op_type: str) -> str | None:
    return None
