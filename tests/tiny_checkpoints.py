"""Tiny random checkpoints, written by transformers itself."""

import torch
import transformers as hf
from support import randomise
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

hf.logging.set_verbosity_error()
hf.logging.disable_progress_bar()

SIZES = {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 3}
VISION = SIZES | {"intermediate_size": 40, "image_size": 32, "patch_size": 8}
DINO = SIZES | {"image_size": 56, "patch_size": 8, "num_labels": 4}
WORDS = [
    "<|endoftext|>",
    "<start>",
    "<unk>",
    *["this", "is", "a", "photo", "of", "red", "big", "dog", "cat", "."],
]
TEXT = SIZES | {
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "vocab_size": len(WORDS),
    "max_position_embeddings": 12,
    "eos_token_id": 0,
    "bos_token_id": 1,
    "pad_token_id": 0,
}
NO_BIASES = {f"{part}_bias": False for part in ("query", "value", "proj", "mlp")}
STRETCH = {"size": {"height": 32, "width": 32}}
CROP = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}


def vit(cls=hf.ViTForImageClassification, **options):
    config = hf.ViTConfig(**VISION | {"num_labels": 4} | options)
    return cls(config), hf.ViTImageProcessorPil(**STRETCH)


def deit(cls):
    processor = hf.DeiTImageProcessorPil(size={"height": 39, "width": 39}, crop_size=32)
    return cls(hf.DeiTConfig(**VISION, num_labels=4)), processor


def dinov2(cls, **options):
    return cls(cls.config_class(**DINO, **options)), hf.BitImageProcessorPil(**CROP)


def dinov3(**options):
    """Its own processor needs torchvision, so it gets ViT's."""
    config = hf.DINOv3ViTConfig(**VISION | {"num_attention_heads": 2} | options)
    return hf.DINOv3ViTModel(config), hf.ViTImageProcessorPil(**STRETCH)


def clip(cls):
    config = hf.CLIPConfig(text_config=TEXT, vision_config=VISION, projection_dim=10, num_labels=4)
    if cls.config_class is hf.CLIPVisionConfig:
        config = hf.CLIPVisionConfig(**VISION, projection_dim=10)
    return cls(config), hf.CLIPImageProcessorPil(**CROP)


def siglip(cls):
    config = hf.SiglipConfig(text_config=TEXT, vision_config=VISION, num_labels=4)
    if cls.config_class is hf.SiglipVisionConfig:
        config = config.vision_config
    return cls(config), hf.SiglipImageProcessorPil(**STRETCH)


CLASSIFIERS = {
    "vit": vit,
    "vit, other options": lambda: vit(qkv_bias=False, hidden_act="gelu_new", layer_norm_eps=0.01),
    "vit, wider heads": lambda: vit(head_dim=12),
    "deit": lambda: deit(hf.DeiTForImageClassification),
    "deit distilled": lambda: deit(hf.DeiTForImageClassificationWithTeacher),
    "dinov2": lambda: dinov2(hf.Dinov2ForImageClassification),
    "dinov2 swiglu": lambda: dinov2(hf.Dinov2ForImageClassification, use_swiglu_ffn=True),
    "dinov2 registers": lambda: dinov2(hf.Dinov2WithRegistersForImageClassification),
    "clip classifier": lambda: clip(hf.CLIPForImageClassification),
    "siglip classifier": lambda: siglip(hf.SiglipForImageClassification),
}
BACKBONES = {
    "vit backbone": lambda: vit(hf.ViTModel),
    "dinov2 backbone": lambda: dinov2(hf.Dinov2Model),
    "dinov3": lambda: dinov3(num_register_tokens=2),
    "dinov3 gated": lambda: dinov3(
        use_gated_mlp=True, hidden_act="silu", rope_theta=30.0, **NO_BIASES
    ),
    "clip": lambda: clip(hf.CLIPModel),
    "clip vision": lambda: clip(hf.CLIPVisionModelWithProjection),
    "siglip": lambda: siglip(hf.SiglipModel),
    "siglip vision": lambda: siglip(hf.SiglipVisionModel),
}


def word_tokenizer():
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<start> $A <|endoftext|>", special_tokens=[("<start>", 1), ("<|endoftext|>", 0)]
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<|endoftext|>")


def save(kind, folder, **options):
    """The model and processor of that kind, which are also saved in `folder`."""
    network, processor = (CLASSIFIERS | BACKBONES)[kind]()
    randomise(network).save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    if kind in ("clip", "siglip"):
        word_tokenizer().save_pretrained(folder)
    return network, processor


def save_adapter(network, folder, base, **options):
    """`network` with a random LoRA adapter, which PEFT saves in `folder`."""
    import peft

    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 3, "target_modules": ["q_proj"]} | options)
    adapted = peft.get_peft_model(network, config)
    config.base_model_name_or_path = str(base)
    randomise(torch.nn.ParameterList(p for p in adapted.parameters() if p.requires_grad), seed=1)
    adapted.eval().save_pretrained(folder, save_embedding_layers=False)
    return adapted
