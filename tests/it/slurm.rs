//! The recipe in examples/slurm, on a real Slurm of one node that the test starts.

use std::ffi::OsString;
use std::net::{IpAddr, TcpListener, ToSocketAddrs};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use crate::shards::{PIPELINE, work};
use crate::support::*;

/// Its daemons end when it is dropped.
struct Cluster {
    dir: PathBuf,
    daemons: Vec<Child>,
}

impl Cluster {
    fn start(work: &Work) -> Self {
        let mut cluster = Self { dir: work.path(""), daemons: Vec::new() };
        let ports = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [controller, node] = ports.map(|listener| listener.local_addr().unwrap().port());
        let (user, host) = (cluster.run("id", &["-un"]), cluster.run("hostname", &["-s"]));
        let dir = work.path("slurm").display().to_string();
        // munged insists that anyone can reach its socket, and nobody else its key.
        fs::set_permissions(&cluster.dir, fs::Permissions::from_mode(0o755)).unwrap();
        let key = work.write("slurm/munge.key", [(); 8].map(|()| getrandom::u64().unwrap().to_le_bytes()).concat());
        fs::set_permissions(key, fs::Permissions::from_mode(0o600)).unwrap();
        // Slurm can listen at the address of the machine's name, or else only at every address.
        let own = (host.as_str(), 0).to_socket_addrs().into_iter().flatten().map(|it| it.ip()).find(IpAddr::is_ipv4);
        let own = own.filter(IpAddr::is_loopback);
        let (address, binding) =
            (own.unwrap_or([127, 0, 0, 1].into()), own.map_or("", |_| "NoCtldInAddrAny,NoInAddrAny"));
        let settings = format!(
            "ClusterName=test SlurmctldHost={host}({address}) SlurmctldPort={controller} SlurmdPort={node} \
             SlurmUser={user} SlurmdUser={user} AuthInfo=socket={dir}/munge.socket,cred_expire=5 \
             StateSaveLocation={dir}/state SlurmdSpoolDir={dir}/spool SlurmctldPidFile={dir}/slurmctld.pid \
             SlurmdPidFile={dir}/slurmd.pid ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none \
             SelectType=select/cons_tres SelectTypeParameters=CR_CPU SlurmdParameters=config_overrides \
             SchedulerParameters=sched_interval=1,batch_sched_delay=0 MailProg=/bin/true KillWait=5 \
             CommunicationParameters={binding}"
        );
        let node = format!("NodeName={host} NodeAddr={address} CPUs=2\nPartitionName=all Nodes=ALL Default=YES\n");
        // `make test` may have unpacked Slurm into a folder of its own.
        let plugins = env::var("TAPLINE_TEST_SLURM_PLUGINS").map_or(String::new(), |it| format!("PluginDir={it}\n"));
        work.write("slurm/slurm.conf", settings.replace(' ', "\n") + "\n" + &plugins + &node);

        let munge = ["key-file=@.key", "socket=@.socket", "pid-file=@.pid", "seed-file=@.seed", "foreground"];
        cluster.spawn("munged", &munge.map(|option| format!("--{}", option.replace('@', &format!("{dir}/munge")))));
        cluster.wait_for("munge", |_| work.path("slurm/munge.socket").exists());
        cluster.spawn("slurmctld", &["-D".into()]);
        cluster.spawn("slurmd", &["-D".into(), "-d".into(), cluster.run("sh", &["-c", "command -v slurmstepd"])]);
        cluster.wait_for("an idle node", |it| it.run("sinfo", &["--noheader", "--format=%t"]) == "idle");
        cluster
    }

    /// With tapline and the daemons on its path.
    fn command(&self, program: &str) -> Command {
        let mut path = OsString::from(Path::new(env!("CARGO_BIN_EXE_tapline")).parent().unwrap());
        path.extend([":".into(), env::var_os("PATH").unwrap(), ":/usr/sbin".into()]);
        let mut command = Command::new(program);
        command.current_dir(&self.dir).env("PATH", path).env("SLURM_CONF", self.dir.join("slurm/slurm.conf"));
        command
    }

    fn spawn(&mut self, daemon: &str, arguments: &[String]) {
        let log = fs::File::create(self.dir.join(format!("slurm/{daemon}.log"))).unwrap();
        let child = self.command(daemon).args(arguments).stdout(Stdio::null()).stderr(log).spawn();
        self.daemons.push(child.expect("`make test` installs Slurm"));
    }

    fn run(&self, program: &str, arguments: &[&str]) -> String {
        let output = self.command(program).args(arguments).stderr(Stdio::inherit()).output().unwrap();
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    }

    fn wait_for(&self, what: &str, is_so: impl Fn(&Self) -> bool) {
        let clock = Instant::now();
        while !is_so(self) {
            let logs = || self.run("sh", &["-c", "tail -n 20 slurm/*.log out/logs/*; squeue"]);
            assert!(clock.elapsed() < Duration::from_secs(180), "never saw {what}:\n{}", logs());
            std::thread::sleep(Duration::from_millis(200));
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.daemons.len() == 3 {
            self.run("scancel", &["--partition=all"]);
        }
        self.daemons.iter_mut().rev().for_each(|daemon| _ = daemon.kill().and_then(|()| daemon.wait()));
    }
}

#[test]
fn an_array_with_one_task_killed_and_one_out_of_time_merges_into_a_single_run() {
    let work = work(3 * 8192);
    let cluster = Cluster::start(&work);
    let ids = cluster.run(repo("examples/slurm/submit.sh").to_str().unwrap(), &["p.yaml", "out", "3", "--time=30"]);
    let array = ids.split(' ').next().unwrap();
    let wait_for_a_window = |index| {
        let folder = format!("out/shards/shard-{index}-of-3");
        work.checkpoint(&folder, |checkpoint| checkpoint["manifest"]["counts"]["prompts"].as_u64() >= Some(2048));
    };

    // As the kernel kills it when memory runs out.
    wait_for_a_window(1);
    let job = cluster.run("squeue", &["--noheader", "--format=%A", &format!("--jobs={array}_1")]);
    let processes = cluster.run("scontrol", &["listpids", &job]);
    let mut processes = processes.lines().filter_map(|line| line.split(' ').next());
    let is_tapline = |id: &&str| fs::read_to_string(format!("/proc/{id}/comm")).is_ok_and(|name| name == "tapline\n");
    cluster.run("sh", &["-c", &format!("kill -KILL {}", processes.find(is_tapline).unwrap())]);
    // The signal that Slurm sends ahead of the time limit.
    wait_for_a_window(2);
    cluster.run("scancel", &["--batch", "--signal=USR1", &format!("{array}_2")]);

    cluster.wait_for("the end of all jobs", |it| it.run("squeue", &["--noheader"]).is_empty());
    for (index, restarts) in [(0, 0), (1, 1), (2, 1)] {
        let job = cluster.run("scontrol", &["show", "job", &format!("{array}_{index}")]);
        assert_mentions(&job, &["JobState=COMPLETED", &format!("Restarts={restarts}")]);
    }
    // The task that was out of time went on from inside a window, which changes the rounding of its rest.
    let (merged, single) = (work.open("out/run"), work.run(PIPELINE, &[]));
    assert!(merged.bytes("results.jsonl") == single.bytes("results.jsonl"));
    ["x", "bare"].iter().for_each(|name| assert_equal(merged.array(name).view(), single.array(name).view()));
}

#[test]
fn a_task_is_not_requeued_after_a_crash_and_only_twice_after_a_kill() {
    for (signal, requeues) in [("SEGV", 0), ("ABRT", 0), ("KILL", 2)] {
        let work = Work::new();
        // `sleep` is where the script would wait for Slurm to end it.
        for (name, body) in
            [("tapline", format!("kill -{signal} $$")), ("scontrol", "echo $1".into()), ("sleep", ":".into())]
        {
            let path = work.write(&format!("bin/{name}"), format!("#!/bin/sh\n{body}\n"));
            fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
        }
        fs::create_dir_all(work.path("out/logs")).unwrap();
        let attempt = |restarts: &u32| {
            let mut script = Command::new("bash");
            script.arg(repo("examples/slurm/shard.sbatch")).args(["p.yaml", "out"]).current_dir(work.path(""));
            script.env("PATH", format!("{}:{}", work.path("bin").display(), env::var("PATH").unwrap()));
            script.envs([
                ("SLURM_ARRAY_JOB_ID", "7"),
                ("SLURM_ARRAY_TASK_ID", "0"),
                ("SLURM_RESTART_COUNT", &restarts.to_string()),
            ]);
            let output = script.output().unwrap();
            !output.status.success() && output.stdout == b"requeue\n"
        };
        assert_eq!((0..20).take_while(attempt).count(), requeues, "{signal}");
    }
}
