"""What is left of a training whose workers have ended. A stop's message is read from the storage, not assumed."""

from kfvision.training.checkpoint_files import saved_steps
from kfvision.training.folder import TrainingFolder


def last_saved_step(folder: TrainingFolder) -> int:
    resumed_from: int = (folder.read_status() or {}).get("resumed_from_step", 0)  # maybe another training's checkpoint
    return max(saved_steps(folder.checkpoints), default=resumed_from)


def what_is_kept(folder: TrainingFolder) -> str:
    if folder.read_result() is not None:
        return "Finished work is saved"
    status, saved = folder.read_status() or {}, last_saved_step(folder)
    # A launcher also writes "stopped", for workers that it killed. Only their own status says where they resumed.
    if status.get("state") == "stopped" and "resumed_from_step" in status and status["step"] == saved:
        return "Finished work is saved"
    if saved:
        return f"The last checkpoint is of step {saved:,}, and any later steps are lost"
    return "The training has no checkpoint, so only the prepared data is kept"
