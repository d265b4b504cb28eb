task: local_perplexity
tag: local
dataset_path: json
dataset_kwargs: {data_files: {test: scripts/lm_eval_tasks/questions.jsonl}}
test_split: test
output_type: loglikelihood_rolling
doc_to_text: ""
doc_to_target: "{{question}} It is {{answer}}."
metric_list: [{metric: word_perplexity}]
