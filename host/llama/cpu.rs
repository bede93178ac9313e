//! The CPU: which variant of its backend is in use, its cores, and the memory that the process may use.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::LazyLock;

use sysinfo::{CGroupLimits, ProcessRefreshKind, ProcessesToUpdate, System};

use super::{Error, backend, shim};

/// ggml's `GGML_MAX_N_THREADS`.
pub(super) const MAX_THREADS: usize = 512;

/// The instruction set that the CPU computes with, such as `avx2`. It is the best that the CPU has, unless the
/// variable `TAPLINE_CPU` names another.
pub fn cpu_variant() -> String {
    // SAFETY: the shim returns a static C string.
    unsafe { backend::text(shim::tl_cpu_variant()) }
}

/// The variants that this build has and this CPU can run, best first.
pub fn cpu_variants() -> Vec<String> {
    // SAFETY: the shim checks the index, and returns a static C string or null.
    let names = (0..).map(|index| unsafe { backend::text(shim::tl_cpu_runnable_variant(index)) });
    names.take_while(|name| !name.is_empty()).collect()
}

/// Whether a variant multiplies float weights in bf16 when the precision is `fast`.
pub(crate) fn has_fast_bf16(variant: &str) -> bool {
    variant.ends_with("bf16")
}

/// Fails if `TAPLINE_CPU` names a variant that could not be used.
pub(super) fn check_variant() -> Result<(), Error> {
    match std::env::var_os("TAPLINE_CPU").filter(|wanted| !wanted.is_empty() && *wanted != *cpu_variant()) {
        Some(wanted) => {
            let allowed = format!("one that this CPU can run: {}", cpu_variants().join(", "));
            Err(Error::setting("TAPLINE_CPU", wanted.display(), allowed))
        }
        None => Ok(()),
    }
}

/// The physical cores that the process may run on, and only the performance cores where it has both kinds.
/// ggml's threads wait for each other after every node, so a slow one holds up all.
pub(crate) fn default_threads() -> usize {
    static THREADS: LazyLock<usize> = LazyLock::new(|| {
        let cores = if cfg!(target_os = "macos") {
            // SAFETY: takes no arguments.
            usize::try_from(unsafe { shim::tl_performance_cores() }).ok()
        } else {
            linux_cores(Path::new("/"))
        };
        // This count respects a cgroup's CPU quota.
        let allowed = std::thread::available_parallelism().map_or(1, usize::from);
        cores.unwrap_or(allowed).clamp(1, allowed.min(MAX_THREADS))
    });
    *THREADS
}

/// Reads Linux's `proc` and `sys` folders under `root`. Returns None if they do not describe the cores.
fn linux_cores(root: &Path) -> Option<usize> {
    let read = |path: &str| std::fs::read_to_string(root.join(path)).ok();
    let of_cpu = |cpu: usize, file: &str| read(&format!("sys/devices/system/cpu/cpu{cpu}/{file}"));
    let mut cpus = cpu_list(read("proc/self/status")?.lines().find_map(|it| it.strip_prefix("Cpus_allowed_list:"))?)?;
    // A mask may name CPUs that are offline, and those have no topology.
    cpus.retain(|&cpu| of_cpu(cpu, "topology/thread_siblings_list").is_some());

    // Intel lists its efficiency cores. ARM gives each core a capacity, and its efficiency cores have about half.
    let efficient = read("sys/devices/cpu_atom/cpus").and_then(|list| cpu_list(&list)).unwrap_or_default();
    let speed = |cpu: usize| match efficient.contains(&cpu) {
        true => 0,
        false => of_cpu(cpu, "cpu_capacity").and_then(|it| it.trim().parse::<u64>().ok()).unwrap_or(1),
    };
    let best = cpus.iter().map(|&cpu| speed(cpu)).max()?;
    let fast = cpus.into_iter().filter(|&cpu| 3 * speed(cpu) >= 2 * best);
    Some(BTreeSet::from_iter(fast.map(|cpu| of_cpu(cpu, "topology/thread_siblings_list"))).len())
}

/// Parses a list such as `0-3,8`.
fn cpu_list(text: &str) -> Option<Vec<usize>> {
    let ranges = text.trim().split(',').map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    });
    Some(ranges.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The machine's memory in bytes, or the limit of the process's cgroup if that is less, as under Slurm or Docker.
pub(super) fn total_memory() -> u64 {
    static TOTAL: LazyLock<u64> = LazyLock::new(|| {
        let (system, cgroups) = memory();
        let totals = cgroups.iter().map(|limits| limits.total_memory).chain([system.total_memory()]);
        totals.filter(|&bytes| bytes > 0).min().unwrap_or(u64::MAX)
    });
    *TOTAL
}

/// The bytes that the process could take now. Cached files count as free, since the system gives them up.
pub(super) fn available_memory() -> u64 {
    let (system, cgroups) = memory();
    let limited = cgroups.iter().filter(|limits| (1..system.total_memory()).contains(&limits.total_memory));
    let unknown = if system.total_memory() == 0 { u64::MAX } else { 0 };
    let on_machine = (system.available_memory() + system.free_swap()).max(unknown);
    limited.map(|limits| limits.total_memory.saturating_sub(limits.rss)).fold(on_machine, u64::min)
}

fn memory() -> (System, Vec<CGroupLimits>) {
    let (mut system, id) = (System::new(), sysinfo::Pid::from_u32(std::process::id()));
    system.refresh_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, ProcessRefreshKind::nothing());
    let cgroups = [system.process(id).and_then(|process| process.cgroup_limits()), system.cgroup_limits()];
    (system, cgroups.into_iter().flatten().collect())
}

/// Returns freed memory to the system, where the allocator would keep it for later.
pub(crate) fn trim_heap() {
    // SAFETY: takes no arguments.
    unsafe { shim::tl_trim_heap() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A machine whose CPU number N has `siblings[N]`, and `extra` files.
    fn cores(allowed: &str, siblings: &[String], extra: &[(String, &str)]) -> Option<usize> {
        let root = tempfile::tempdir().unwrap();
        let topology = siblings.iter().enumerate().map(|(cpu, list)| {
            (format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"), list.as_str())
        });
        let status = format!("Name:\ttapline\nCpus_allowed_list:\t{allowed}\n");
        for (path, text) in topology.chain(extra.iter().cloned()).chain([("proc/self/status".into(), &*status)]) {
            std::fs::create_dir_all(root.path().join(&path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), format!("{text}\n")).unwrap();
        }
        linux_cores(root.path())
    }

    #[test]
    fn threads_of_one_core_count_once_within_the_mask() {
        let server = Vec::from_iter((0..128).map(|cpu| format!("{},{}", cpu % 64, cpu % 64 + 64)));
        assert_eq!(cores("0-255", &server, &[]), Some(64));
        assert_eq!(cores("0-3,64-67", &server, &[]), Some(4));
        assert_eq!(cores("0-3,70", &server, &[]), Some(5));
        assert_eq!(cores("0-7", &[], &[]), None);
    }

    #[test]
    fn efficiency_cores_count_only_when_there_are_no_others() {
        let pairs = (0..12).map(|cpu| format!("{}-{}", cpu / 2 * 2, cpu / 2 * 2 + 1));
        let intel = Vec::from_iter(pairs.chain((12..20).map(|cpu| cpu.to_string())));
        let atoms = [("sys/devices/cpu_atom/cpus".to_owned(), "12-19")];
        assert_eq!(cores("0-19", &intel, &atoms), Some(6));
        assert_eq!(cores("14-19", &intel, &atoms), Some(6));
        assert_eq!(cores("0,14-19", &intel, &atoms), Some(1));

        let capacities = ["414", "414", "414", "414", "870", "870", "870", "1024"].into_iter().enumerate();
        let files = capacities.map(|(cpu, it)| (format!("sys/devices/system/cpu/cpu{cpu}/cpu_capacity"), it));
        assert_eq!(cores("0-7", &Vec::from_iter((0..8).map(|cpu| cpu.to_string())), &Vec::from_iter(files)), Some(4));
    }
}
