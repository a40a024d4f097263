//! The keys and tensors that a program leaves unused, and which of them matter.

use std::collections::BTreeSet;

use ir::Tensor;

use crate::config::{Config, most};
use crate::{Error, Major, Model, Purpose};

/// Keys of `config.json` that change no answer, or that the `tasks` crate reads. A `*` at one end
/// stands for anything.
const HARMLESS_KEYS: &str = "
    _* *_version *_token_id *_token_ids custom_pipelines transformers_weights
    *dropout *dropout_prob *dropout_rate *_pdrop *layerdrop initializer_* init_std
    gradient_checkpointing pretraining_tp chunk_size_feed_forward reorder_and_upcast_attn
    attn_implementation fusion_config output_* return_dict torchscript use_bfloat16 summary_*
    id2label label2id num_labels problem_type finetuning_task task_specific_params tokenizer_class
    sentence_transformers sbert_ce_* is_encoder_decoder is_decoder tie_word_embeddings
    num_hidden_layers num_key_value_heads decoder_vocab_size sinusoidal_pos_embds
    sliding_window max_window_layers position_embedding_type
    model_type dtype torch_dtype router_aux_loss_coef router_jitter_noise *_softmax_in_fp32
    out_features out_indices stage_names apply_layernorm reshape_hidden_states use_mask_token
    drop_path_rate layerscale_value encoder_stride pooler_act pooler_output_size logit_scale_init_value
    mask_* apply_spec_augment classifier_proj_size use_weighted_layer_sum median_filter_width
    deterministic_flash_attn reference_compile repad_logits_with_grad use_flash_attn fused_*
    unpad_inputs use_memory_efficient_attention pad_vocab_size_multiple logn_attention_clip1
    vision_config mm_tokens_per_image *_token_index mtp_* mamba_ssm_dtype";

/// Keys of well-known checkpoints that no version of transformers reads any more, or ever did.
const DEAD_KEYS: &str = "
    n_ctx n_positions n_special predict_special_tokens tie_weights_ directionality pooler_*
    add_bias_logits add_final_layer_norm normalize_* static_position_embeddings
    extra_pos_embeddings apply_residual_connection_post_layernorm is_llama_config
    rope_interleaved use_mrope transformers.js_config
    bias_dropout_fusion masked_softmax_fusion skip_bias_add* inference_runner max_batch_size
    max_sequence_length pad_key_length pre_allocate_kv_cache validate_runner_input tokenizer_name
    full_attn_mod interpolate_factor down_scale_factor gap_size net_structure_type num_memory_blocks
    layers_to_keep parallel_block_tied_norm scale_attn_* use_xentropy dense_seq_output";

/// Tensors that may go unused: constants that the program computes for itself, and leftovers that
/// transformers drops. It never calls the module `shared`, so adapting that one changes nothing.
const HARMLESS_TENSORS: &str = "
    *.position_ids *.token_type_ids *.inv_freq *.attn.bias *.attn.masked_bias *.version
    *.EncDecAttention.relative_attention_bias.weight *shared.adapted.weight
    *.attention.bias *.attention.masked_bias *.embed_positions.weights *.attn.embed_positions
    *embeddings.mask_token";

/// What sees images, and what drafts tokens, beside a model whose text alone is served.
const OTHER_TENSORS: &str = "
    vision_tower.* model.vision_tower.* multi_modal_projector.* model.multi_modal_projector.*
    visual.* model.visual.* mtp.*";

/// An encoder's checkpoint may hold heads for other tasks than the one that is served.
const HEAD_TENSORS: &str = "
    cls.* lm_head.* vocab_* classifier.* pre_classifier.* qa_outputs.* classification_head.*
    final_logits_bias *pooler.dense.weight *pooler.dense.bias *pooler.weight *pooler.bias score.*
    embed_out.* head.* decoder.bias decoder.weight predictions.* sop_classifier.* lm_predictions.*
    mask_predictions.* discriminator_predictions.* generator_predictions.* generator_lm_head.*";

/// What the front reads of a model that compares images with texts.
const CONTRASTIVE_TENSORS: &str = "logit_scale logit_bias";

/// What the classifiers of CLIP and SigLIP pass by.
const BYPASSED_TENSORS: &str = "vision_model.post_layernorm.* vision_model.head.*";

fn is_among(patterns: &str, name: &str) -> bool {
    patterns.split_whitespace().any(|it| match (it.strip_prefix('*'), it.strip_suffix('*')) {
        (Some(end), _) => name.ends_with(end),
        (_, Some(start)) => name.starts_with(start),
        _ => name == it,
    })
}

/// Refuses the keys that transformers obeys in any family, and that no program here does.
pub fn refuse_unsupported(config: &Config) -> Result<(), Error> {
    for key in [
        "add_cross_attention",
        "tie_encoder_decoder",
        "pruned_heads",
        "configuration_files",
        "per_layer_config",
        "attention_chunk_size",
        "kv_sharing_modes",
    ] {
        config.require_unset(key, "it is not supported")?;
    }
    Ok(())
}

/// Refuses the keys that ask for another attention mask than the program's.
pub fn refuse_other_masks(config: &Config, model: &Model) -> Result<(), Error> {
    // `is_causal` turns a decoder's causal mask off, or gives an encoder one.
    let is_causal = model.program.is_causal();
    let is_plain = !model.is_encoder_decoder();
    if config.has("is_causal") && !(is_plain && config.flag("is_causal", is_causal)? == is_causal) {
        return Err(config.lacking("is_causal", "left out: no other mask is supported"));
    }
    // transformers reads this only for Gemma, but TEI and the models' own code do for others.
    const BOTH_WAYS: &str = "use_bidirectional_attention";
    if is_causal && !config.is_read(BOTH_WAYS) && config.flag(BOTH_WAYS, false)? {
        return Err(config.lacking(BOTH_WAYS, "false for this family"));
    }
    if config.is_read("layer_types") {
        return Ok(());
    }
    // Every layer of this family is alike. If it has no window, transformers 5 gives it one all the
    // same, through its cache.
    let usual =
        if model.program.window().is_some() { "sliding_attention" } else { "full_attention" };
    let kinds = config.texts("layer_types")?;
    if kinds.iter().any(|&kind| kind != usual) {
        return Err(config.lacking("layer_types", format!("{usual} for every layer")));
    }
    let is_cached =
        config.saved_by() == Major::Five && !model.is_encoder_task() && kinds.is_empty();
    if is_cached && !config.is_read("sliding_window") {
        let positions = model.positions.unwrap_or(most::POSITIONS);
        if config.size("sliding_window", positions, usize::MAX)? < positions {
            return Err(config.lacking("sliding_window", "left out: this family has no window"));
        }
    }
    Ok(())
}

/// The keys that nothing has read and that may matter. Call this once the program is built, since
/// building it is what reads the keys.
pub fn unused_keys(config: &Config) -> Vec<String> {
    let matters = |key: &&str| !is_among(HARMLESS_KEYS, key) && !is_among(DEAD_KEYS, key);
    config.unread().filter(matters).map(String::from).collect()
}

impl Model {
    /// Whether a tensor belongs to the head that an encoder has for its task.
    pub fn is_of_head(&self, tensor: &Tensor) -> bool {
        self.is_encoder_task() && is_among(HEAD_TENSORS, &tensor.names[0])
    }

    /// Those of a checkpoint's tensors that are neither used nor known to change nothing.
    pub fn unused_tensors<'a>(&self, stored: impl IntoIterator<Item = &'a str>) -> Vec<&'a str> {
        let tensors = self.program.tensors().chain(self.program.optional_tensors());
        let used: BTreeSet<_> = tensors.flat_map(|it| it.into_owned().names).collect();
        let is_harmless = |name| {
            is_among(HARMLESS_TENSORS, name)
                || is_among(OTHER_TENSORS, name)
                || self.scheme.as_ref().is_some_and(|scheme| scheme.owns(name, &used))
                || (self.is_encoder_task() && is_among(HEAD_TENSORS, name))
                || (self.purpose == Purpose::Contrastive && is_among(CONTRASTIVE_TENSORS, name))
                || (self.purpose == Purpose::Images && is_among(BYPASSED_TENSORS, name))
        };
        stored.into_iter().filter(|&name| !used.contains(name) && !is_harmless(name)).collect()
    }
}
