"""The earlier name of `frozen.placeholder_model`."""

from jaxcalib.inference.frozen import placeholder_model

stand_in = placeholder_model
