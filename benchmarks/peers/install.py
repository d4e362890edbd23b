"""The peers' own environment, with the same torch, transformers and peft as this one."""

import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

PEERS = ["bergson==2.5.1", "dattri-llm==0.1.0", "dattri==0.3.0", "traker==0.3.2", "kronfluence==1.0.1"]
SHARED = ["torch", "transformers", "peft", "accelerate", "datasets", "numpy", "scipy"]
# What the peers import besides. They also declare torchvision, torchaudio, bitsandbytes and pretty_midi, which nothing
# here imports, and the first two would replace torch.
NEEDED = ["jaxtyping==0.3.11", "ml_dtypes==0.7.0", "natsort==8.4.0", "petname==2.9", "simple-parsing==0.1.9"]
NEEDED += ["torchopt==0.7.3", "einconv==0.1.0", "einops==0.8.2", "opt-einsum==3.4.0"]


def pins() -> list[str]:
    return [f"{name}=={version(name).partition('+')[0]}" for name in SHARED]


def peers_python(work: Path) -> Path:
    """Installs, unless the same versions are there."""
    folder = work / "peers-venv"
    python, record = folder / "bin/python", folder / "installed.txt"
    wanted = "\n".join([*pins(), *NEEDED, *PEERS])
    if not record.exists() or record.read_text() != wanted:
        print(f"Installing the peers into {folder}", file=sys.stderr, flush=True)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        for packages in ([*pins(), *NEEDED], ["--no-deps", *PEERS]):
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True)
        record.write_text(wanted)
    return python
