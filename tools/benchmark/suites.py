"""Which candidates run on which workloads, and which of them are compared."""

from benchmark import workloads

TENSORFLOW_BASELINES = ["keras", "keras-xla", "by-hand", "by-hand-xla"]
OTHER_FRAMEWORKS = ["keras-jax", "accelerate", "accelerate-compile"]
BASELINES = [*TENSORFLOW_BASELINES, *OTHER_FRAMEWORKS]
TFGA_CANDIDATES = ["trainer", "accumulator", "accumulator-xla", "fit", "fit-wrapper"]
DISTRIBUTED_CANDIDATES = ["trainer", "accumulator", "fit", "by-hand", "big-batch"]
INFERENCE_METHODS = ["evaluate", "predict"]
CHECKPOINT_ACTIONS = ["save", "restore"]
INFERENCE_PREFIXES = ["trainer", "fit", "keras", "keras-xla"]
# By interface: its candidates and their baselines. The fastest of each group is compared.
COMPARISONS = {
    "trainer": (["trainer", "trainer-chunked"], [*BASELINES, "transformers"]),
    "fit": (["fit"], BASELINES),
    "fit over trainer": (["fit"], ["trainer"]),
    "accumulator": (["accumulator", "accumulator-xla"], ["by-hand", "by-hand-xla"]),
    **{
        f"{prefix}-{method}": ([f"{prefix}-{method}"], [f"keras-{method}", f"keras-xla-{method}"])
        for prefix in ("trainer", "fit")
        for method in INFERENCE_METHODS
    },
    **{
        action: ([f"trainer-{action}"], [f"keras-{action}", f"tensorflow-{action}"])
        for action in CHECKPOINT_ACTIONS
    },
}
SMALL_WORKLOADS = [
    workload.name for workload in workloads.EXACT_WORKLOADS if workload.size == "small"
]

# By suite, each case: a workload, micro-batches per update (0: default), topology, candidates.
SUITES = {
    "speed": [
        (name, 0, "device", [*TFGA_CANDIDATES, *BASELINES]) for name in workloads.list_drawn_names()
    ],
    "exact": [
        (workload.name, 0, "device", [*TFGA_CANDIDATES, "big-batch"])
        for workload in workloads.EXACT_WORKLOADS
    ],
    # An update is one batch here. "fit" stands for a prepared model.
    **{
        method: [
            (name, 0, "device", [f"{prefix}-{method}" for prefix in INFERENCE_PREFIXES])
            for name in workloads.list_drawn_names()
            if method == "evaluate" or not name.startswith("text")  # Keras cannot join its outputs.
        ]
        for method in INFERENCE_METHODS
    },
    "checkpoints": [
        (f"{name}-{{seed}}", 0, "device", [*COMPARISONS[action][0], *COMPARISONS[action][1]])
        for name in ("transformer-small", "wide-large")
        for action in CHECKPOINT_ACTIONS
    ],
    # For its times to the first update.
    "variables": [
        (f"mlp-{count}-variables", 0, "device", ["trainer-plain", "keras"])
        for count in workloads.VARIABLE_COUNTS
    ],
    "steps": [
        *(
            ("mlp-small", k, "device", ["trainer", "fit", "keras", "keras-xla"])
            for k in (1, 2, 8, 64)
        ),
        ("mlp-small", 512, "device", ["trainer"]),
    ],
    "distributed": [
        *(
            (name, 0, topology, DISTRIBUTED_CANDIDATES)
            for topology in ("replicas", "workers")
            for name in SMALL_WORKLOADS
        ),
        ("wide-wire", 0, "workers", ["trainer", "reduce-each"]),
    ],
    "memory": [
        ("unequal-1GB", 0, "device", [name])
        for name in ("trainer", "trainer-saving", "trainer-bf16", "accumulator", "fit", "keras")
    ],
    "distributed-memory": [
        ("unequal-1GB", 0, topology, [name])
        for topology in ("replicas", "workers")
        for name in ("trainer", "trainer-sharded", "sharded-saving")
    ],
    "sharding": [("unequal-1GB", 0, "workers", ["trainer", "trainer-sharded"])],
    "coupled": [("transformer-4096", 0, "device", ["trainer", "coupled"])],
}
# "gpu" runs where there is one, and the others only when named. The last two need the extra `hub`.
OPTIONAL_SUITES = {
    "quick": [
        (name, 0, "device", ["trainer", "fit", "keras", "keras-xla", "keras-jax", "accelerate"])
        for name in workloads.list_drawn_names(("small",))
    ],
    "gpu": [
        (workload.name, 0, "device", ["trainer", "fit", "keras", "keras-xla", *OTHER_FRAMEWORKS])
        for workload in workloads.GPU_WORKLOADS
    ],
    "pretrained": [
        ("roberta-base", 0, "device", ["trainer", "keras", "transformers"]),
        ("distilgpt2-82M", 0, "device", ["trainer", "trainer-chunked", "keras", "transformers"]),
        ("distilgpt2-instructions", 0, "device", ["trainer-chunked", "keras", "transformers"]),
    ],
    # What the long texts take beyond the short ones is activations.
    "activations": [
        (name, 0, "device", ["trainer", "low-memory"])
        for name in ("distilgpt2-16", "distilgpt2-1024")
    ],
}
