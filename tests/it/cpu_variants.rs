//! The variants of the CPU backend, of which one is chosen when the process starts.

use serde_json::Value as Json;

use crate::support::*;

fn inspect(work: &Work) -> Json {
    serde_json::from_str(&work.ok("inspect tiny.gguf --json")).unwrap()
}

/// Holds the variant in use to Transformers, with float weights and quantised ones, and returns its name.
fn check(work: &Work) -> Json {
    let (folder, reference) =
        (repo("tests/reference/tiny-llama3"), read_json(repo("tests/reference/tiny-llama3.json")));
    let expected = read_f16(&repo("tests/reference/tiny-llama3.npy"));
    let yaml = serde_json::json!({
        "model": {"source": folder, "device": "cpu"},
        "prompts": {"items": reference["prompts"]},
        "capture": {"x": {"layers": "all", "tokens": "prompt"}},
    });
    let run = |weights: &str, tolerance: f32| {
        let run = work.run(&yaml.to_string(), &[&format!("model.weights={weights}")]);
        let errors = row_errors(run.array("x").view(), expected.slice(ndarray::s![.., ..3, ..]));
        assert!(errors.iter().all(|&error| error < tolerance), "{weights}: {errors:?}");
        run.manifest()["cpu"].take()
    };
    run("q8_0", 0.15);
    run("f16", TOLERANCE)
}

#[test]
fn each_variant_that_this_cpu_can_run_matches_transformers() {
    let mut work = Work::with_tiny_model().with_own_caches();
    let found = inspect(&work);
    assert_eq!(found["cpu"], found["cpu_variants"][0]);
    // `make test-aarch64` says which variant its emulated CPU should get.
    assert!(std::env::var("TAPLINE_TEST_VARIANT").ok().is_none_or(|variant| found["cpu"] == variant), "{found}");
    assert_mentions(&work.ok("inspect tiny.gguf"), &[&format!("CPU variant   {}", found["cpu"].as_str().unwrap())]);
    for variant in found["cpu_variants"].as_array().unwrap() {
        work.set_env("TAPLINE_CPU", variant.as_str().unwrap());
        assert_eq!(check(&work), *variant);
    }
    work.set_env("TAPLINE_CPU", "avx9000");
    work.wrong("inspect tiny.gguf", "`TAPLINE_CPU` is avx9000, but must be one that this CPU can run");
}

#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
fn older_cpus_get_a_variant_that_they_can_run() {
    let emulating = |cpu: &str| {
        let mut work = Work::with_tiny_model().with_own_caches();
        work.run_with(&["qemu-x86_64", "-cpu", cpu, env!("CARGO_BIN_EXE_tapline")]);
        work
    };
    // It has AVX2, under a system that does not save its registers.
    assert_eq!(inspect(&emulating("Haswell,-xsave"))["cpu"], "x86-64");
    for (cpu, variant) in [("qemu64", "x86-64"), ("IvyBridge", "x86-64"), ("Haswell", "avx2")] {
        let mut work = emulating(cpu);
        assert_eq!(check(&work), variant);
        work.set_env("TAPLINE_CPU", "avx512");
        work.wrong("inspect tiny.gguf", "one that this CPU can run");
    }
}

/// Programs may call ggml's CPU functions through `sys`, and must get the variant that sessions use.
#[test]
#[cfg(all(target_os = "linux", target_arch = "x86_64"))]
#[allow(unsafe_code)]
fn the_raw_bindings_reach_the_chosen_variant() {
    use tapline::llama::{cpu_variant, sys};
    // SAFETY: these take no arguments.
    let (avx2, avx512) = unsafe { (sys::ggml_cpu_has_avx2(), sys::ggml_cpu_has_avx512()) };
    let variant = cpu_variant();
    assert_eq!((avx2 == 1, avx512 == 1), (variant != "x86-64", variant.starts_with("avx512") || variant == "amx"));
}
