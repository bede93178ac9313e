//! A request's `parameters` and `readouts`.

use super::*;
use crate::support::*;

pub const STEERED: &str = "
parameters:
  alpha: {min: -4, max: 4, default: 0, description: <b>How hard</b>}
  mood: {type: text, choices: [glad, sad], default: glad}
  times: {type: integer, min: 1, max: 3, default: 1}
  loud: {type: boolean, default: false}
prompts: {chat: {template: ../chat.jinja, system: '{{ mood * times }}{{ \"!\" if loud else \"\" }}'}}
steer: {s: {vector: ../v.npy, layers: 0, scale: '{{ alpha }}'}}
capture:
  score: {layers: [0, 2], tokens: [last, generated], readout: {project: ../v.npy}}
  wide: {layers: 0, readout: {logits: {}}}
";

/// A tiny model, with the vector and the template that [`STEERED`] names.
pub fn with_vector() -> Work {
    let work = Work::with_tiny_model();
    work.numpy("np.save('v', np.arange(32, dtype='f4') / 100); print(0)");
    work.write("chat.jinja", "{% for message in messages %}{{ message.content }};{% endfor %}");
    work
}

fn pipeline() -> String {
    format!("{TINY}generate: {{max_tokens: 4, sampler: [{{logit_bias: {{97: 100}}}}, greedy]}}{STEERED}")
}

#[test]
fn a_requests_values_and_read_outs_are_those_of_a_run_whose_rows_have_the_values() {
    let work = with_vector();
    let (path, values) =
        (work.write("served/p.yaml", pipeline()), json!({"alpha": 2.5, "mood": "sad", "times": 2, "loud": true}));
    work.write("rows.csv", "text,Alpha,mood,times,loud\nq,2.5,sad,2.0,TRUE\nq,,,,\n");
    let run =
        work.finished(work.try_run_file(&path, &[], &[&format!("prompts.file={}", work.path("rows.csv").display())]));
    let spelled = run.results("prompt_tokens");
    let spelled = |row: usize| String::from_iter(spelled[row].as_array().unwrap().iter().filter_map(Json::as_str));
    assert_eq!([spelled(0), spelled(1)], ["<s>sadsad!;q;", "<s>glad;q;"]);

    let (host, expected) = (work.serve(), run.array("score"));
    for (row, parameters) in [values, json!(null)].into_iter().enumerate() {
        let expected = expected.slice(ndarray::s![5 * row..5 * row + 5, .., ..]);
        let own = host.run("p", json!({"prompts": ["q"], "parameters": parameters})).json(200);
        assert_equal(array(&own["captures"]["score"]).view(), expected);

        let messages = json!([{"role": "user", "content": "q"}]);
        let body = json!({"model": "p", "messages": messages, "parameters": parameters, "readouts": ["score"]});
        let mut readouts = host.post("/v1/chat/completions", body).json(200)["choices"][0]["readouts"].take();
        let readouts = readouts.as_array_mut().unwrap();
        assert!(
            readouts[..4].iter().all(|it| it["text"] == "a" && it["phase"] == "generated" && it["capture"] == "score")
        );
        readouts.rotate_right(1);
        let values = readouts.iter().flat_map(|it| serde_json::from_value::<Vec<f32>>(it["values"].clone()).unwrap());
        assert_equal(Array3::from_shape_vec((5, 2, 1), values.collect()).unwrap().view(), expected);
    }
    assert_different(expected.slice(ndarray::s![1..5, .., ..]), expected.slice(ndarray::s![6.., .., ..]));
}

#[test]
fn a_blank_cell_gets_the_default() {
    let work = Work::with_tiny_model();
    work.write("rows.csv", "text,alpha\nq,1.5\nq,\nq, \nq, 1.50\n");
    let run = work.run(
        "model: {source: tiny.gguf}
parameters: {alpha: {min: -2, max: 2, default: 1.5}}
prompts: {file: rows.csv, template: '{{ text }} {{ alpha }}'}
capture: {x: {layers: 0}}",
        &[],
    );
    let rows = run.array("x");
    (1..4)
        .for_each(|row| assert_equal(rows.slice(ndarray::s![row..=row, .., ..]), rows.slice(ndarray::s![..1, .., ..])));
}

#[test]
fn a_value_out_of_range_is_refused_however_it_is_sent() {
    let work = with_vector();
    work.write("served/p.yaml", pipeline());
    let host = work.serve();
    assert_eq!(
        host.listed("p")["parameters"]["times"],
        json!({"type": "integer", "min": 1.0, "max": 3.0, "default": 1, "description": null})
    );
    for (values, problem) in [
        (json!({"alpha": 4.5}), "a number from -4 to 4"),
        (json!({"alpha": "NaN"}), "a number from -4 to 4"),
        (json!({"alpha": [1]}), "a number from -4 to 4"),
        (json!({"times": 1.5}), "a whole number from 1 to 3"),
        (json!({"mood": "{{ 1 }}"}), r#"one of ["glad", "sad"]"#),
        (json!({"loud": 2}), "true or false"),
    ] {
        let (name, mut row) = (values.as_object().unwrap().keys().next().unwrap(), values.clone());
        row["text"] = "q".into();
        assert_mentions(&host.run("p", json!({"prompts": ["q"], "parameters": values})).error(400), &[name, problem]);
        assert_mentions(&host.run("p", json!({"prompts": [row]})).error(400), &[name, problem]);
    }
    let complete =
        |field: &str, value: Json| host.post("/v1/completions", json!({"model": "p", "prompt": "q", field: value}));
    assert_mentions(&complete("parameters", json!({"beta": 1})).error(400), &["parameters.beta", "alpha"]);
    assert_mentions(&complete("readouts", json!(["wide"])).error(400), &["256 values", r#"["score"]"#]);
}

#[test]
fn a_parameter_that_is_wrong_or_unused_is_refused() {
    let work = Work::with_tiny_model();
    for (written, problem) in [
        ("beta: {min: 0, max: 1, default: 0}", "no template reads the parameter `beta`"),
        ("text: {type: text, default: a}", "a column that tapline uses itself"),
        ("alpha: {default: 0}", "needs a finite `min`"),
        ("alpha: {min: 0, max: 1}", "`default`"),
        ("alpha: {min: 0, max: 1, default: 2}", "`default` is 2, but must be a number from 0 to 1"),
        ("alpha: {type: boolean, default: true, max: 1}", "`max`"),
    ] {
        let yaml = format!("{FLAT}\ngenerate: {{max_tokens: 1}}\nparameters: {{{written}}}");
        assert_mentions(&work.refused(2, &yaml, &["prompts.template='{{ text }}{{ alpha }}'"]), &[problem]);
    }
}
