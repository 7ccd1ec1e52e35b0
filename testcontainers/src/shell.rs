//! A conversation with the POSIX shell that supervises one server, here or in a container.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use crate::error::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(60);

pub(crate) struct Shell {
    input: Pin<Box<dyn AsyncWrite + Send>>,
    output: Pin<Box<dyn AsyncBufRead + Send>>,
}

impl Shell {
    pub(crate) fn new(input: impl AsyncWrite + Send + 'static, output: impl AsyncBufRead + Send + 'static) -> Self {
        Self { input: Box::pin(input), output: Box::pin(output) }
    }

    /// Returns the output of `script`, which must succeed.
    pub(crate) async fn run(&mut self, script: &str) -> Result<String> {
        timeout(PATIENCE, self.exchange(script))
            .await
            .unwrap_or_else(|elapsed| Err(elapsed.into()))
            .map_err(Error::io("control the server through its shell"))
    }

    async fn exchange(&mut self, script: &str) -> io::Result<String> {
        let marker = format!("end-{:x}-", fastrand::u64(..));
        let text = format!("{{\n{script}\n}} 2>&1; printf '\\n{marker}%s\\n' $?\n");
        self.input.write_all(text.as_bytes()).await?;
        self.input.flush().await?;
        let mut output = String::new();
        loop {
            let mut line = Vec::new();
            if self.output.read_until(b'\n', &mut line).await? == 0 {
                return Err(io::Error::other(format!("the shell is gone. {output}")));
            }
            let line = String::from_utf8_lossy(&line);
            if let Some(status) = line.strip_prefix(&marker) {
                output.pop();
                return match status.trim() {
                    "0" => Ok(output),
                    _ => Err(io::Error::other(output)),
                };
            }
            output.push_str(&line);
        }
    }

    pub(crate) async fn write_file(&mut self, path: &str, bytes: &[u8]) -> Result<()> {
        let octal: String = bytes.iter().map(|byte| format!("\\{byte:03o}")).collect();
        let script = format!("printf '{octal}' >{}", quote(path));
        self.run(&script).await.map(drop)
    }
}

pub(crate) fn quote(word: &str) -> String {
    format!("'{}'", word.replace('\'', r"'\''"))
}
