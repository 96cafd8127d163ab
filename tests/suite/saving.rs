//! A save replaces its own file, whole or not at all, and harms no other.

use crate::support::*;
use sporecast::ErrorKind;
use sporecast::prelude::*;
use std::path::Path;

/// Every element of every tensor is the number of the version.
fn save_version(version: usize, elements: usize, path: &Path) -> Result<()> {
    io::save_tensors(["a", "b"].map(|name| (name, Tensor::full([elements], version))), path)
}

fn saved_version(path: &Path) -> f64 {
    let all = ops::concat(&Vec::from_iter(io::load_checkpoint(path).unwrap().into_values()), 0);
    assert_eq!(values(&all.min_all()), values(&all.max_all()));
    values(&all.max_all())[0]
}

fn names_in(folder: &Path) -> Vec<String> {
    let mut names =
        Vec::from_iter(folder.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

#[cfg(unix)]
type Writer = fn(&Path) -> Result<()>;

/// Each way to write a file, with a name for it.
#[cfg(unix)]
fn writers() -> Vec<(&'static str, Writer)> {
    let weights: Writer = |path| io::save_checkpoint(&nn::Dense::new(2, 1), path);
    let graph: Writer = |path| io::export(&nn::Dense::new(2, 1), &Tensor::ones([3, 2]), path);
    let log: Writer = |path| {
        let net = nn::Dense::new(2, 1);
        let (opt, rows) = (optim::Adam::new(net.trainable_params(), 0.1), (counting([4, 2]), counting([4, 1])));
        let (rows, mut logger) = (data::Dataset::from_tensors(rows).batch(2), train::CsvLogger::new(path));
        train::Model::new(net, ops::mse_loss, opt).train(1, &rows, &mut [&mut logger]).map(drop)
    };
    let mut all = vec![("net.safetensors", weights), ("net.sporecast", graph), ("log.csv", log)];
    all.extend(cfg!(feature = "mindspore").then_some(("net.ckpt", weights)));
    all.extend(cfg!(feature = "onnx").then_some(("net.onnx", graph)));
    all
}

#[test]
#[cfg(unix)]
fn a_link_is_replaced_and_the_file_that_it_shares_is_left_alone() -> Result<()> {
    use std::os::unix::fs::{PermissionsExt, symlink};
    for (name, write) in writers() {
        let cache = tempfile::tempdir().unwrap();
        let [blob, soft, hard] =
            ["blobs/abc".into(), format!("snapshots/main/{name}"), name.into()].map(|name| cache.path().join(name));
        [&blob, &soft].iter().try_for_each(|path| std::fs::create_dir_all(path.parent().unwrap())).unwrap();
        std::fs::write(&blob, "shared").unwrap();
        std::fs::set_permissions(&blob, PermissionsExt::from_mode(0o600)).unwrap();
        symlink("../../blobs/abc", &soft).and_then(|()| std::fs::hard_link(&blob, &hard)).unwrap();
        for link in [soft, hard] {
            write(&link)?;
            let new = link.symlink_metadata().unwrap();
            assert!(new.is_file() && new.len() > 6 && new.permissions().mode() & 0o777 == 0o600, "{name}: {new:?}");
            assert_eq!(std::fs::read(&blob).unwrap(), b"shared", "{name}");
        }
    }
    Ok(())
}

#[test]
#[cfg(unix)]
fn what_is_not_a_file_is_refused_and_stays() {
    use std::os::unix::fs::symlink;
    fn pipe(path: &Path) {
        assert!(std::process::Command::new("mkfifo").arg(path).status().unwrap().success());
    }
    type Make = fn(&Path);
    let targets: [(Make, &str); 6] = [
        (pipe, "a pipe"),
        (|path| drop(std::os::unix::net::UnixListener::bind(path).unwrap()), "a socket"),
        (|path| std::fs::create_dir(path).unwrap(), "a folder"),
        (|path| symlink("gone", path).unwrap(), "a link to a file that does not exist"),
        (|path| symlink(path, path).unwrap(), "cannot write"),
        (
            |path| {
                pipe(&path.with_file_name("pipe"));
                symlink("pipe", path).unwrap()
            },
            "a pipe",
        ),
    ];
    for (name, write) in writers() {
        for (make, words) in targets {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join(name);
            make(&path);
            let state = || (path.symlink_metadata().unwrap().file_type(), names_in(folder.path()));
            let before = state();
            assert_error(&write(&path).unwrap_err(), ErrorKind::Io, words);
            assert_eq!(state(), before, "{name}");
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn a_link_to_an_open_stream_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let (output, link) = (std::fs::File::create(folder.path().join("output")).unwrap(), folder.path().join("stdout"));
    std::os::unix::fs::symlink(format!("/proc/self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&output)), &link).unwrap();
    assert_error(&save_version(1, 1, &link).unwrap_err(), ErrorKind::Io, "a stream of the process");
    assert!(link.is_symlink());
}

#[test]
fn a_checkpoint_may_be_named_like_a_graph() -> Result<()> {
    let (folder, fresh) = (tempfile::tempdir().unwrap(), nn::Dense::new(2, 1));
    let path = folder.path().join("net.sporecast");
    for net in [nn::Dense::new(2, 1), nn::Dense::new(2, 1)] {
        io::save_checkpoint(&net, &path)?;
        io::restore(&fresh, &path)?;
        assert_eq!(values(&fresh.weight.value()), values(&net.weight.value()));
    }
    Ok(())
}

#[test]
fn weights_do_not_replace_a_graph_or_an_index_unless_they_bring_the_graph() -> Result<()> {
    let (folder, net, x) = (tempfile::tempdir().unwrap(), nn::Dense::new(2, 1), floats(&[10.0, 100.0]).unsqueeze(0));
    let [graph, index] = ["net.sporecast", "model.safetensors.index.json"].map(|name| folder.path().join(name));
    io::export(&net, &x, &graph)?;
    assert_error(&io::save_checkpoint(&net, &graph).unwrap_err(), ErrorKind::Format, "it holds a graph");
    assert_error(&io::save_checkpoint(&net, &index).unwrap_err(), ErrorKind::Format, "that of an index");
    let mut weights = io::Weights::open(&graph)?;
    weights.tensors.extend([("weight".into(), floats(&[1.0, 2.0]).unsqueeze(0)), ("bias".into(), floats(&[3.0]))]);
    weights.save(&graph)?;
    assert_values(&io::load(&graph)?.call(&x), &[213.0]);
    Ok(())
}

#[test]
fn a_kill_at_any_moment_leaves_a_whole_checkpoint_and_the_next_save_removes_the_rest() {
    if let Some(path) = std::env::var_os("CHECKPOINT").filter(|_| is_own_process()) {
        return (1..1 << 24).for_each(|version| {
            save_version(version, 1 << 18, path.as_ref()).inspect(|()| println!("saved")).unwrap()
        });
    }
    let (kills, mut torn) = (if stress() { 500 } else { 12 }, 0);
    for kill in (0..).take_while(|&kill| kill < 5000) {
        let folder = tempfile::tempdir().unwrap();
        let (path, mut command) = (folder.path().join("net.safetensors"), own_process(""));
        command.env("CHECKPOINT", &path).env("SPORECAST_DEVICE", "cpu").stdout(std::process::Stdio::piped());
        let mut saver = command.spawn().unwrap();
        let mut lines = std::io::BufRead::lines(std::io::BufReader::new(saver.stdout.as_mut().unwrap()));
        assert!(lines.any(|line| line.unwrap().ends_with("saved")));
        std::thread::sleep(std::time::Duration::from_micros(kill * 7919 % 10_000));
        saver.kill().and_then(|()| saver.wait()).unwrap();
        assert!(saved_version(&path) >= 1.0);
        torn += names_in(folder.path()).len() - 1;
        std::fs::write(folder.path().join(".notes.tmp"), "not ours").unwrap();
        save_version(1, 1, &folder.path().join("next.safetensors")).unwrap();
        assert_eq!(names_in(folder.path()), [".notes.tmp", "net.safetensors", "next.safetensors"]);
        if kill + 1 >= kills && torn > 0 {
            return println!("{torn} of {} kills came while a file was being written", kill + 1);
        }
    }
    panic!("no kill came while a file was being written");
}

#[test]
fn saves_at_the_same_time_leave_one_another_alone() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["a", "a", "b", "c"].map(|name| folder.path().join(name));
    std::thread::scope(|scope| {
        for path in &paths {
            scope.spawn(move || (1..=25).for_each(|version| save_version(version, 1 << 12, path).unwrap()));
        }
    });
    assert_eq!(paths.map(|path| saved_version(&path)), [25.0; 4]);
    assert_eq!(names_in(folder.path()), ["a", "b", "c"]);
}

#[test]
#[cfg(unix)]
fn a_full_disk_leaves_the_earlier_checkpoint_and_nothing_else() {
    in_limited_process("-f 64", &[("SPORECAST_DEVICE", "cpu")], || {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("net.safetensors");
        save_version(1, 100, &path).unwrap();
        assert_error(&save_version(2, 1 << 16, &path).unwrap_err(), ErrorKind::Io, "net.safetensors");
        assert_eq!((saved_version(&path), names_in(folder.path()).len()), (1.0, 1));
    });
}

#[test]
#[cfg(target_os = "linux")]
fn saving_and_loading_hold_no_second_copy_of_the_weights() {
    const TENSOR: usize = 4 << 20;
    const WEIGHTS: usize = 16 * TENSOR;
    #[track_caller]
    fn assert_growth(limit: usize, work: impl FnOnce() -> Result<()>) {
        // Linux then sets the peak back to the present size.
        std::fs::write("/proc/self/clear_refs", "5").unwrap();
        let before = memory("VmHWM");
        work().unwrap();
        let growth = memory("VmHWM").saturating_sub(before);
        assert!(growth <= limit + 4 * TENSOR, "{growth} bytes");
    }
    in_own_process(&[("SPORECAST_DEVICE", "cpu")], || {
        let folder = tempfile::tempdir().unwrap();
        let layers = || Vec::from_iter((0..16).map(|_| nn::Dense::new(1024, 1024).has_bias(false)));
        let (trained, mut kept) = (layers(), Vec::new());
        trained.iter().for_each(|layer| layer.weight.assign(&Tensor::full([1024, 1024], 7.0)).unwrap());
        for name in ["net.safetensors"].into_iter().chain(cfg!(feature = "mindspore").then_some("net.ckpt")) {
            let (path, fresh, transposed) = (folder.path().join(name), layers(), layers());
            assert_growth(0, || io::save_checkpoint(&trained, &path));
            assert_growth(WEIGHTS, || io::restore(&fresh, &path));
            assert_growth(WEIGHTS, || io::Weights::open(&path)?.transpose(|_| true).load_into(&transposed).map(drop));
            assert_growth(0, || io::restore(&fresh, &path));
            assert_eq!(values(&fresh[15].weight.value().select(0, -1)), [7.0; 1024]);
            // Memory that is freed would be used again, and hide the next peak.
            kept.push((fresh, transposed));
        }
    });
}
