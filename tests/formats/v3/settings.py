def get_config():
    return {
        "model": {"pretrained": "../v1/bart", "relations": "../v1/relations.jsonl", "inference_init": "teacher"},
        "data": {
            "stories": "../v1/stories",
            "knowledge": "../v1/knowledge.jsonl",
            "exclude_eval_stories": False,
            "max_labelled_stories": 3,
            "max_events_per_story": 2,
        },
        "teacher": {"learning_rate": 0.01},
        "endings": {"epochs": 1, "learning_rate": 0.01},
        "joint": {"epochs": 2, "learning_rate": 0.01, "evals_per_epoch": 1, "select_by": "loss"},
        "decode": {"max_new_tokens": 4},
    }
