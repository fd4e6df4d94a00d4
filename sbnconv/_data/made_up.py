from sbnconv._inputs.synthetic import MAX_NUMBERS as MOST_NUMBERS
from sbnconv._inputs.synthetic import natural, natural_like, noise, placeholder

__all__ = ["MOST_NUMBERS", "natural", "natural_like", "noise", "placeholder"]
