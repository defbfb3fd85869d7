"""Settings that the tests combine."""


def replicate(degree):
    return {"parallelism.data_parallel_replicate_degree": degree}


def tensor(degree):
    return {"parallelism.tensor_parallel_degree": degree, "model.n_layers": 2}  # DTensor is slow on small tensors


def context(degree):
    return {"parallelism.context_parallel_degree": degree}


def pipeline(schedule, parts=2):
    return {
        "parallelism.pipeline_parallel_degree": 2,
        "parallelism.pipeline_parallel_schedule": schedule,
        "parallelism.pipeline_parallel_microbatches": parts,
    }


def recompute(choice):
    if choice == "full":
        return {"activation_checkpoint.mode": "full"}
    return {"activation_checkpoint.mode": "selective", "activation_checkpoint.selective_ac_option": choice}


TIED = {"model.tie_embeddings": True}
TILES = {"training.tile_tokens": 56}
HEAD_TILES = {"training.tile_kv_heads": 1}
COMPILE = {"compile.enable": True}
COMPACT = {"optimizer.state": "compact"}
EARLY = {"training.enable_cpu_offload": True, "offload.update": "during_backward"}
KEEP_ATTENTION = {"activation_checkpoint.mode": "full", "activation_checkpoint.keep_attention": True}


def keep_layers(count):
    return {"activation_checkpoint.mode": "full", "activation_checkpoint.keep_layers": count}


def accumulating(micro_batches, size=1):
    return {
        "training.global_batch_size": -1,
        "training.local_batch_size": size,
        "training.gradient_accumulation_steps": micro_batches,
    }
