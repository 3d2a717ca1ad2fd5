use serde::Serialize;

use crate::Failure;
use crate::output::{Report, table};

#[derive(Serialize)]
pub struct Devices {
    devices: Vec<Device>,
    unavailable: Vec<Unavailable>,
}

#[derive(Serialize)]
struct Device {
    id: String,
    name: String,
    kind: String,
}

#[derive(Serialize)]
struct Unavailable {
    platform: &'static str,
    reason: String,
}

pub fn devices() -> Result<Devices, Failure> {
    let survey = tensorferry::devices().wait()?;
    let devices = survey.devices().iter().map(|device| Device {
        id: device.id().to_string(),
        name: device.name().to_owned(),
        kind: format!("{:?}", device.kind()).to_lowercase(),
    });
    let unavailable = survey.unavailable().iter().map(|absent| Unavailable {
        platform: absent.platform().name(),
        reason: absent.reason().to_string(),
    });
    Ok(Devices { devices: devices.collect(), unavailable: unavailable.collect() })
}

impl Report for Devices {
    fn text(&self) -> String {
        let present = self.devices.iter().map(|device| [&*device.id, &device.kind, &device.name]);
        let absent =
            self.unavailable.iter().map(|absent| [absent.platform, "unavailable", &absent.reason]);
        table(present.chain(absent).map(|row| row.map(String::from)))
    }
}
