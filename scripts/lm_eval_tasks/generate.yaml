task: local_generate
tag: local
dataset_path: json
dataset_kwargs: {data_files: {test: scripts/lm_eval_tasks/questions.jsonl}}
test_split: test
output_type: generate_until
doc_to_text: "Question: {{question}}\nAnswer:"
doc_to_target: answer
generation_kwargs: {until: ["\n", ".", ",", "?", "!", ";"], max_gen_toks: 12, do_sample: false}
metric_list: [{metric: exact_match, ignore_case: true, regexes_to_ignore: ["^.* "]}]
