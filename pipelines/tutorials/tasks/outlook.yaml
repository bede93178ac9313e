# A task for lm-evaluation-harness, not a pipeline. See docs/tutorials/evaluation.md.
task: outlook
dataset_path: csv
dataset_kwargs: {data_files: {test: tasks/outlook.csv}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{ start }}"
doc_to_choice: "{{ [hopeful, bleak] }}"
doc_to_target: 0
metric_list: [{metric: acc}]
