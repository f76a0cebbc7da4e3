"""The networks. These files import only torch, transformers and each other."""

# First, because importing it registers these models, which must not be half imported by then.
import transformers  # noqa: F401
