//! Finds the files of a public model.

use hf_hub::progress::{Progress, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFResult};
use sporecast::{Error, Result};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Sender, channel};
use std::time::Duration;

/// `model` is a folder, or else a name on the Hugging Face Hub, whose files are downloaded once into the hub's usual cache.
///
/// The client follows `HF_HOME`, `HF_ENDPOINT`, `HF_TOKEN` and the usual variables for proxies. A download fails after a
/// minute without progress, or after `HF_HUB_DOWNLOAD_TIMEOUT` seconds.
pub fn file(model: &str, name: &str) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        let path = Some(Path::new(model).join(name)).filter(|path| path.exists());
        return path.ok_or_else(|| Error::other(format!("the folder `{model}` has no {name}")));
    }
    let failed = |cause| Error::other(format!("`{model}` is no folder, and its {name} cannot be downloaded: {cause}"));
    let seconds = std::env::var("HF_HUB_DOWNLOAD_TIMEOUT").map_or(Ok(60), |text| text.parse());
    let seconds = seconds.map_err(|_| failed("HF_HUB_DOWNLOAD_TIMEOUT is not a whole number of seconds".into()))?;

    // The client has no timeout, and its first request takes no HTTP client of ours. So it runs on a thread that is watched.
    let ((sender, events), (model, name)) = (channel(), (model.to_owned(), name.to_owned()));
    std::thread::spawn(move || sender.send(Some(download(&model, &name, Heartbeat(sender.clone()).into()))));
    loop {
        match events.recv_timeout(Duration::from_secs(seconds)) {
            Ok(None) => {}
            Ok(Some(outcome)) => return outcome.map_err(|cause| failed(cause.to_string())),
            Err(_) => return Err(failed(format!("nothing has come for {seconds} s"))),
        }
    }
}

fn download(model: &str, name: &str, progress: Progress) -> HFResult<PathBuf> {
    let (owner, model) = hf_hub::split_id(model);
    let repository = HFClientSync::new()?.model(owner, model);
    let request = || repository.download_file().filename(name);
    request().local_files_only(true).send().or_else(|_| request().progress(progress).send())
}

/// Sends `None` at each step of a download, on the channel that later carries its outcome.
struct Heartbeat(Sender<Option<HFResult<PathBuf>>>);

impl ProgressHandler for Heartbeat {
    fn on_progress(&self, _: &ProgressEvent) {
        _ = self.0.send(None);
    }
}
