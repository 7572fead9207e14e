//! What the disk does for a program that only writes and syncs.

use crate::{Result, median};
use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

/// All that has been written to the device since the machine started.
///
/// A process's own count is too high, since the kernel counts all of a large page when a part of it changes.
pub fn written_bytes() -> Result<f64> {
    let device = std::fs::metadata(env!("CARGO_TARGET_TMPDIR"))?.dev();
    let counts = std::fs::read_to_string(format!("/sys/dev/block/{}:{}/stat", device >> 8, device & 0xff))?;
    Ok(counts.split_whitespace().nth(6).ok_or("the device has no count of sectors")?.parse::<f64>()? * 512.0)
}

pub fn describe() -> Result {
    let append = |bytes: usize, count: usize| -> Result<f64> {
        let (mut file, data, began) =
            (tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR"))?, vec![1; bytes], Instant::now());
        (0..count).try_for_each(|_| file.write_all(&data).and_then(|()| file.sync_data()))?;
        Ok(count as f64 / began.elapsed().as_secs_f64())
    };
    let of_three = |bytes, count| (0..3).map(|_| append(bytes, count)).collect::<Result<Vec<_>>>().map(median);
    let (small, large) = (of_three(1 << 10, 2000)?, of_three(4 << 20, 128)? * f64::from(4 << 20) / 1e6);
    println!(
        "the disk takes {small:.0} synced appends of 1 KiB a second, and {large:.0} MB a second in appends of 4 MiB"
    );
    Ok(())
}
