"""CalFAT with the scale factors of its authors' code, as a plug-in objective."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from clients.objectives import CalFat, Classifier, Outer

_SCALE = 10


class Scaled(CalFat):
    """Minimise CE(10 z + log n), and attack the KL of softmax(z + 0.1 log n)."""

    def __init__(self, class_counts: Tensor) -> None:
        super().__init__(class_counts)
        self.log_counts = self.log_counts / _SCALE

    def outer_and_logits(self, model: Classifier, x: Tensor, x_adv: Tensor, y: Tensor) -> Outer:
        z = model(x_adv)
        return Outer(cross_entropy(_SCALE * (z + self.log_counts), y), z)
