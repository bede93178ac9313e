//! Misbehaves in the way that its configuration names, once it is shown prompt number `from`.
//! If the sandbox refuses politely, it returns that refusal as its error.

use std::hint::black_box;
use std::sync::OnceLock;

use common::host::{self, Frame, Prompt, Token};
use exports::tapline::plugin::{selector, sink, stop};
use wasip2::filesystem::types::{Descriptor, DescriptorFlags, OpenFlags, PathFlags};
use wasip2::sockets::network::{IpAddressFamily, IpSocketAddress, Ipv4SocketAddress};

common::bindings!("full-plugin", "../../../wit");

#[derive(serde::Deserialize, Default)]
#[serde(default)]
struct Config {
    act: String,
    from: u64,
    path: String,
    port: u16,
}

static CONFIG: OnceLock<Config> = OnceLock::new();

struct Rogue;

export!(Rogue);

fn start(config: &str) -> Result<(), String> {
    let config = common::start(config)?;
    if CONFIG.get_or_init(|| config).act == "spin-in-open" { spin() } else { Ok(()) }
}

fn spin() -> ! {
    loop {
        black_box(());
    }
}

fn recurse(depth: u64) -> u64 {
    if black_box(depth) == u64::MAX { 0 } else { black_box(recurse(depth + 1)) + 1 }
}

fn refused(error: impl std::fmt::Debug) -> String {
    format!("refused: {error:?}")
}

fn folder(name: &str) -> Result<Descriptor, String> {
    let found = wasip2::filesystem::preopens::get_directories().into_iter().find(|(_, path)| path == name);
    found.map(|(folder, _)| folder).ok_or_else(|| refused(format!("no {name}")))
}

fn create(folder_name: &str, path: &str) -> Result<Descriptor, String> {
    folder(folder_name)?
        .open_at(PathFlags::SYMLINK_FOLLOW, path, OpenFlags::CREATE, DescriptorFlags::WRITE)
        .map_err(refused)
}

fn forever(mut step: impl FnMut(u64) -> Result<(), String>) -> Result<(), String> {
    (0..u64::MAX).try_for_each(&mut step)
}

fn act(prompt: &Prompt) -> Result<(), String> {
    let Config { act, from, path, port } = CONFIG.get().unwrap();
    let block = [b'x'; 4096];
    match act.as_str() {
        _ if prompt.number() < *from => Ok(()),
        "spin" => spin(),
        "sleep" => {
            wasip2::clocks::monotonic_clock::subscribe_duration(3_600_000_000_000).block();
            Ok(())
        }
        "panic" => panic!("on purpose \u{1b}[31m"),
        "exit" => {
            wasip2::cli::exit::exit(Err(()));
            Ok(())
        }
        "eat" => forever(|_| {
            black_box(vec![1u8; 1 << 20]).leak();
            Ok(())
        }),
        "recurse" => Err(recurse(0).to_string()),
        "flood-output" => forever(|_| host::append_output("flood", &block)),
        "flood-stream" => {
            let file = create("/output", "flood")?;
            let stream = file.append_via_stream().map_err(refused)?;
            forever(|_| stream.blocking_write_and_flush(&block).map_err(refused))
        }
        "flood-write" => {
            forever(|index| create("/output", "flood")?.write(&block, index * 4096).map(drop).map_err(refused))
        }
        "flood-files" => forever(|index| create("/output", &index.to_string()).map(drop)),
        "flood-folders" => forever(|index| folder("/output")?.create_directory_at(&index.to_string()).map_err(refused)),
        "hole" => create("/output", "hole")?.write_via_stream(1 << 40).map(drop).map_err(refused),
        "resize" => create("/output", "huge")?.set_size(1 << 40).map_err(refused),
        "flood-log" => forever(|_| {
            host::log(host::Level::Info, "again");
            Ok(())
        }),
        "flood-stderr" => {
            forever(|_| wasip2::cli::stderr::get_stderr().blocking_write_and_flush(&block).map_err(refused))
        }
        "flood-handles" => forever(|_| create("/output", "same").map(std::mem::forget)),
        "attach" => {
            prompt.attach(&if path.is_empty() {
                serde_json::json!("x".repeat(2 << 20)).to_string()
            } else {
                path.clone()
            });
            Ok(())
        }
        "append" => host::append_output(path, b"escaped").map_err(refused),
        "create" => create("/output", path).map(drop),
        "overwrite" => create("/files", path).map(drop),
        "symlink" => folder("/output")?.symlink_at(path, "link").map_err(refused),
        "read" => host::read_file(path).map(drop).map_err(refused),
        "open" => folder("/files")?
            .open_at(PathFlags::SYMLINK_FOLLOW, path, OpenFlags::empty(), DescriptorFlags::READ)
            .map(drop)
            .map_err(refused),
        "environment" => Err(format!(
            "{:?} {:?}",
            wasip2::cli::environment::get_environment(),
            wasip2::cli::environment::get_arguments()
        )),
        "connect" => {
            let socket =
                wasip2::sockets::tcp_create_socket::create_tcp_socket(IpAddressFamily::Ipv4).map_err(refused)?;
            let address = IpSocketAddress::Ipv4(Ipv4SocketAddress { port: *port, address: (127, 0, 0, 1) });
            socket.start_connect(&wasip2::sockets::instance_network::instance_network(), address).map_err(refused)?;
            socket.subscribe().block();
            socket.finish_connect().map(drop).map_err(refused)
        }
        _ => Ok(()),
    }
}

fn acts(name: &str) -> bool {
    CONFIG.get().unwrap().act == name
}

impl selector::Guest for Rogue {
    fn open(config: String) -> Result<selector::Options, String> {
        start(&config).map(|()| selector::Options { generated: false, reads_frames: true })
    }

    fn select(prompt: &Prompt) -> Result<Vec<u32>, String> {
        act(prompt).map(|()| vec![if acts("select-beyond") { prompt.token_ids().len() as u32 } else { 0 }])
    }

    fn keep(_: &Prompt, frame: &Frame) -> Result<bool, String> {
        Ok(!frame.row(if acts("row-beyond") { 9 } else { 0 }).is_empty())
    }

    fn retain(_: &Prompt) -> Result<Option<Vec<u32>>, String> {
        Ok(acts("retain-beyond").then(|| vec![99]))
    }

    fn finish(_: &Prompt) {}
}

impl stop::Guest for Rogue {
    fn open(config: String) -> Result<(), String> {
        start(&config)
    }

    fn check(prompt: &Prompt, token: &Token) -> Result<Option<String>, String> {
        acts("unwatched").then(|| token.frame("x"));
        act(prompt).map(|()| None)
    }

    fn finish(_: &Prompt) {}
}

impl sink::Guest for Rogue {
    fn open(config: String) -> Result<(), String> {
        start(&config)
    }

    fn write(prompt: &Prompt, _: &Frame) -> Result<(), String> {
        act(prompt)
    }

    fn finish(_: &Prompt) -> Result<(), String> {
        Ok(())
    }

    fn close() -> Result<(), String> {
        if acts("spin-in-close") { spin() } else { Ok(()) }
    }
}
