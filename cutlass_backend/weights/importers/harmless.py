"""Fields of a quantisation config that change neither the layout nor the meaning of the stored tensors."""

# The tensors show which layers are quantised.
_LAYER_SELECTION = """
    block_name_to_quantize exclude exclude_modules ignore ignore_layers ignored_layers ignored_modules
    inside_layer_modules lm_head module_name_preceding_first_block modules_in_block_to_quantize modules_to_convert
    modules_to_not_convert quant_block_list quant_lm_head to_quant_block_names
"""
_CALIBRATION = """
    act_group_aware amp batch_size cache_block_outputs calibration damp damp_auto_increment damp_percent dataset
    duo_scaling enable_alg_ext enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input fallback foem gptaq
    gradient_accumulate_steps hessian hyb_act iters low_gpu_mem_usage lr minmax_lr mock_quantization model_seqlen mse
    n_samples nsamples offload_to_disk offload_to_disk_path pad_token_id percdamp scale_dtype seed seqlen static_groups
    tokenizer train_bs true_sequential use_quant_input
"""
_PROVENANCE = """
    autoround_version meta model_file_base_name model_name_or_path producer provider quant_library quant_method
    transformers_version
"""
# How the library that wrote the checkpoint would run it.
_RUNTIME = """
    backend dequantize device disable_exllama disable_exllamav2 do_fuse exllama_config fuse_max_seq_len
    max_input_length modules_to_fuse run_compressed use_cuda_fp16 use_exllama use_exllama_v2 use_optimized_inference
"""
# The KV cache and attention keep the model's dtype.
_ATTENTION = """
    kv_cache_dtype kv_cache_quant_algo kv_cache_scheme static_attention_dtype static_attention_granularity
    static_kv_dtype static_kv_granularity
"""

HARMLESS = frozenset((_LAYER_SELECTION + _CALIBRATION + _PROVENANCE + _RUNTIME + _ATTENTION).split())
# AutoRound adds these to every format that it exports.
AUTO_ROUND_ACTIVATIONS = frozenset({"act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_sym"})
