"""The fixes in the words of Hugging Face's Trainer and of Lightning, by `RunData.framework`.

A table has only the kinds that differ from those for a script with its own loop. `{0}` is the fix's value.
"""

NEEDS_MEMORY = "Each rank then needs memory for the unsharded gradients"
_HOOK = "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook"
_REPEAT = "repeat the dataset and set max_steps, so that one epoch spans the whole run"


def _argument(name: str, value: str = "{0}") -> str:
    return f"set {name}={value} in TrainingArguments (--{name} {value})"


FOR_FRAMEWORK = {
    "transformers": {
        "compress": f"{_HOOK}; then in a TrainerCallback's on_train_begin, call"
        " trainer.model_wrapped.register_comm_hook(None, fp16_compress_hook)",
        "accumulate": _argument("gradient_accumulation_steps"),
        "no_sync": "remove sync_each_batch from accelerator_config, and call backward only once in training_step",
        "log_less": "raise logging_steps in TrainingArguments",
        "evaluate": "pass eval_dataset to Trainer, or call trainer.evaluate() on every rank",
        "workers": f"{_argument('dataloader_num_workers')}, with dataloader_persistent_workers=True",
        "some_workers": "raise dataloader_num_workers in TrainingArguments",
        "fewer_workers": "lower dataloader_num_workers in TrainingArguments",
        "persistent": _argument("dataloader_persistent_workers", "True"),
        "repeat": _REPEAT,
        "prefetch": "raise dataloader_prefetch_factor in TrainingArguments",
        "even": "pass the whole dataset as train_dataset on every rank, and let Trainer split it",
        "split": "leave the DataLoader to Trainer, or return self.accelerator.prepare(loader) in get_train_dataloader",
        "larger_batch": "raise per_device_train_batch_size in TrainingArguments",
        "similar": 'set train_sampling_strategy="group_by_length" in TrainingArguments (in transformers 4,'
        " group_by_length=True)",
        "save": 'set save_strategy="steps" and save_steps={0} in TrainingArguments',
        "save_once": 'set save_strategy="no" in TrainingArguments, and call trainer.save_model() at the end',
        "evaluate_less": 'set eval_strategy="steps" and raise eval_steps in TrainingArguments, or shorten eval_dataset',
        "stabilize": "lower learning_rate or max_grad_norm in TrainingArguments,",
        "wrap": "let Trainer wrap the model in DDP: load the model without a device_map that spans several GPUs",
        "call_ddp": "in compute_loss and training_step, call the model that is passed in, not self.model",
        "device": "leave the choice of a GPU to Trainer: remove set_device, and device_map from from_pretrained",
    },
    "lightning": {
        "compress": f"{_HOOK}; Trainer(..., strategy=DDPStrategy(ddp_comm_hook=fp16_compress_hook))",
        "accumulate": "Trainer(..., accumulate_grad_batches={0})",
        "no_sync": "use Trainer(..., accumulate_grad_batches={0}), or in manual optimization run all but the last"
        " batch under self.trainer.model.no_sync()",
        "log_less": "raise log_every_n_steps in Trainer(...)",
        "evaluate": "evaluate in validation_step, and use self.log(..., sync_dist=True)",
        "repeat": _REPEAT,
        "even": "give every rank's DataLoader the whole dataset, with Trainer(..., use_distributed_sampler=True)",
        "split": "Trainer(..., use_distributed_sampler=True), with no sampler of your own",
        "save": "Trainer(..., callbacks=[ModelCheckpoint(every_n_train_steps={0})])",
        "save_once": "use Trainer(..., enable_checkpointing=False) without a ModelCheckpoint, and call"
        " trainer.save_checkpoint(path) after fit",
        "evaluate_less": "raise check_val_every_n_epoch or val_check_interval, or lower limit_val_batches",
        "stabilize": "lower the learning rate, set gradient_clip_val in Trainer(...),",
        "wrap": 'use Trainer(..., strategy="ddp"), with devices set to the ranks per node and num_nodes to the nodes',
        "call_ddp": "leave the backward pass to Lightning, or call self.manual_backward(loss) outside no_sync()",
        "device": "set devices in Trainer(...) to the number of GPUs per node, and not to a list",
    },
}
_TRAINER_FSDP = {
    "compress": "set bf16=True in TrainingArguments, which also computes in bfloat16",
    "accumulate": f"{FOR_FRAMEWORK['transformers']['accumulate']}. {NEEDS_MEMORY}",
}
FOR_FRAMEWORK_AND_STRATEGY = {
    ("transformers", "FSDP1"): {
        **_TRAINER_FSDP,
        "reshard": _argument("fsdp", "'shard_grad_op'"),
        "hybrid": _argument("fsdp", "'hybrid_shard'"),
    },
    ("transformers", "FSDP2"): {
        **_TRAINER_FSDP,
        "reshard": "set reshard_after_forward to false in fsdp_config",
        "hybrid": "TrainingArguments(..., parallelism_config=ParallelismConfig(dp_replicate_size=nodes,"
        " dp_shard_size=gpus_per_node))",
    },
    # Lightning skips the exchange while it accumulates only under DDP.
    ("lightning", "FSDP1"): {
        "compress": "FSDPStrategy(..., mixed_precision=MixedPrecision(reduce_dtype=torch.bfloat16))",
        "accumulate": "set automatic_optimization = False, and run all but the last batch under"
        f" self.trainer.model.no_sync(). With FSDP, accumulate_grad_batches saves no communication. {NEEDS_MEMORY}",
        "reshard": 'FSDPStrategy(..., sharding_strategy="SHARD_GRAD_OP")',
        "hybrid": 'FSDPStrategy(..., sharding_strategy="HYBRID_SHARD", device_mesh=(nodes, gpus_per_node))',
    },
    ("lightning", "FSDP2"): {
        "compress": "in configure_model, fully_shard(..., mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.bfloat16))",
        "accumulate": "use Trainer(..., accumulate_grad_batches={0}), and in training_step call the sharded module's"
        f" set_requires_gradient_sync((batch_idx + 1) % {{0}} == 0). {NEEDS_MEMORY}",
    },
}
