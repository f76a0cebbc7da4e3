"""The processor of a dual encoder for video. One for images has the stock `VisionTextDualEncoderProcessor`."""

from typing import Any

from transformers import ProcessorMixin


class JepaVideoTextProcessor(ProcessorMixin):
    """Takes `text`, and `videos` as the frames of clips."""

    def __init__(self, video_processor: Any = None, tokenizer: Any = None, **options: Any) -> None:
        super().__init__(video_processor, tokenizer)
