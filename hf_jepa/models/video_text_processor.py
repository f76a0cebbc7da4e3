"""The processor of a video-text dual encoder. Image-text ones use the stock `VisionTextDualEncoderProcessor`."""

from typing import Any

from transformers import ProcessorMixin


class JepaVideoTextProcessor(ProcessorMixin):
    """Tokenises `text` and preprocesses `videos`, which are given as the frames of clips."""

    def __init__(self, video_processor: Any = None, tokenizer: Any = None, **options: Any) -> None:
        super().__init__(video_processor, tokenizer)
