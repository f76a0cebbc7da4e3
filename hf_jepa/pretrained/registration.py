"""Importing this module lets the `Auto` classes of transformers load our own model types without remote code."""

from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForImageClassification,
    AutoModelForVideoClassification,
    AutoModelForZeroShotImageClassification,
    AutoProcessor,
)

from ..models.classifiers import JepaForImageClassification, JepaForVideoClassification
from ..models.clip_classifier import JepaClipClassifier, JepaClipClassifierConfig
from ..models.dual_encoder import JepaDualEncoder, JepaDualEncoderConfig
from ..models.encoder import JepaEncoder, JepaEncoderConfig
from ..models.slot_prior import JepaSlotPrior, JepaSlotPriorConfig
from ..models.slot_tokenizer import JepaSlotTokenizer, JepaSlotTokenizerConfig
from ..models.video_encoder import JepaVideoEncoder, JepaVideoEncoderConfig
from ..models.video_text_processor import JepaVideoTextProcessor

AutoConfig.register(JepaEncoderConfig.model_type, JepaEncoderConfig, exist_ok=True)
AutoModel.register(JepaEncoderConfig, JepaEncoder, exist_ok=True)
AutoModelForImageClassification.register(JepaEncoderConfig, JepaForImageClassification, exist_ok=True)

AutoConfig.register(JepaVideoEncoderConfig.model_type, JepaVideoEncoderConfig, exist_ok=True)
AutoModel.register(JepaVideoEncoderConfig, JepaVideoEncoder, exist_ok=True)
AutoModelForVideoClassification.register(JepaVideoEncoderConfig, JepaForVideoClassification, exist_ok=True)

AutoConfig.register(JepaClipClassifierConfig.model_type, JepaClipClassifierConfig, exist_ok=True)
AutoModel.register(JepaClipClassifierConfig, JepaClipClassifier, exist_ok=True)
AutoModelForVideoClassification.register(JepaClipClassifierConfig, JepaClipClassifier, exist_ok=True)
AutoConfig.register(JepaDualEncoderConfig.model_type, JepaDualEncoderConfig, exist_ok=True)
AutoModel.register(JepaDualEncoderConfig, JepaDualEncoder, exist_ok=True)
AutoModelForZeroShotImageClassification.register(JepaDualEncoderConfig, JepaDualEncoder, exist_ok=True)
AutoProcessor.register(JepaDualEncoderConfig, JepaVideoTextProcessor, exist_ok=True)

AutoConfig.register(JepaSlotTokenizerConfig.model_type, JepaSlotTokenizerConfig, exist_ok=True)
AutoModel.register(JepaSlotTokenizerConfig, JepaSlotTokenizer, exist_ok=True)
AutoConfig.register(JepaSlotPriorConfig.model_type, JepaSlotPriorConfig, exist_ok=True)
AutoModel.register(JepaSlotPriorConfig, JepaSlotPrior, exist_ok=True)
