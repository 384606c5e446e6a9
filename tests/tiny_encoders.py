"""Small speech encoders with random weights, saved as `save_pretrained` saves real ones."""

import torch
import transformers

SHAPE = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 64}
CONVOLUTIONS = {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
STABLE = {"do_stable_layer_norm": True, "feat_extract_norm": "layer"}
WHISPER = {"d_model": 64, "encoder_layers": 3, "encoder_attention_heads": 2, "encoder_ffn_dim": 128, "init_std": 0.1}
DECODER = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
ARCHITECTURES = {  # model class, preprocessor class, config
    "whisper": ("WhisperModel", "WhisperFeatureExtractor", WHISPER | DECODER),
    "wav2vec2": ("Wav2Vec2ForCTC", "Wav2Vec2FeatureExtractor", SHAPE | CONVOLUTIONS),
    "wav2vec2-stable": ("Wav2Vec2ForPreTraining", "Wav2Vec2FeatureExtractor", SHAPE | CONVOLUTIONS | STABLE),
    "hubert": ("HubertModel", "Wav2Vec2FeatureExtractor", SHAPE | CONVOLUTIONS),
    "wavlm": ("WavLMModel", "Wav2Vec2FeatureExtractor", SHAPE | CONVOLUTIONS),
    "w2v-bert": ("Wav2Vec2BertModel", "SeamlessM4TFeatureExtractor", SHAPE),
}


def save_encoder(architecture, directory, seed=0):
    """Save a model of `architecture` in `directory`, and return it with its preprocessor."""
    model_name, preprocessor_name, config = ARCHITECTURES[architecture]
    model_class = getattr(transformers, model_name)
    torch.manual_seed(seed)
    model, preprocessor = model_class(model_class.config_class(**config)), getattr(transformers, preprocessor_name)()
    model.save_pretrained(directory)
    preprocessor.save_pretrained(directory)
    return model.eval(), preprocessor
