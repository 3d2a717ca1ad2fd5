//! Host buffers that stay mapped while the device copies to and from them, through wgpu-hal.

use std::ptr::NonNull;

use tensorferry_core::backend::ALIGNMENT;
use tensorferry_core::{Error, ErrorKind, Result};
use wgpu::hal::api::Vulkan;
use wgpu::hal::{self, Device as _};
use wgpu::{BufferUsages, BufferUses};

pub fn is_possible(device: &wgpu::Device) -> bool {
    // SAFETY: nothing is done with the raw device.
    unsafe { device.as_hal::<Vulkan>() }.is_some()
}

/// A zeroed buffer of `size` bytes, which is not 0, and where the host sees it.
pub fn map(device: &wgpu::Device, size: u64) -> Result<(wgpu::Buffer, NonNull<u8>)> {
    let label = Some("tensorferry pinned");
    // MAP_READ alone picks cached host memory. With MAP_WRITE it would be slow to read, and might lie on the device.
    let by_device = BufferUses::COPY_SRC | BufferUses::COPY_DST | BufferUses::STORAGE_READ_ONLY;
    let usage = BufferUses::MAP_READ | by_device;
    let descriptor = hal::BufferDescriptor {
        label,
        size,
        usage,
        memory_flags: hal::MemoryFlags::PREFER_COHERENT,
    };
    let unsupported = |why: &str| Error::new(ErrorKind::Unsupported, why);
    // SAFETY: the buffer is mapped within its size, and is either destroyed unmapped or handed,
    // initialised, to the device that made it.
    unsafe {
        let raw_device =
            device.as_hal::<Vulkan>().ok_or_else(|| unsupported("the device is not Vulkan"))?;
        let (raw, _) = raw_device.create_buffer(&descriptor).map_err(from_hal)?;
        let start = raw_device.map_buffer(&raw, 0..size).map_err(from_hal).and_then(|mapping| {
            if mapping.is_coherent && mapping.ptr.align_offset(ALIGNMENT as usize) == 0 {
                return Ok(mapping.ptr);
            }
            raw_device.unmap_buffer(&raw);
            Err(unsupported("the driver's host memory is not coherent and aligned"))
        });
        let start = match start {
            Ok(start) => start,
            Err(error) => {
                raw_device.destroy_buffer(raw);
                return Err(error);
            }
        };
        drop(raw_device);
        start.write_bytes(0, size as usize);
        let usage = BufferUsages::COPY_SRC | BufferUsages::COPY_DST | BufferUsages::STORAGE;
        let descriptor = wgpu::BufferDescriptor { label, size, usage, mapped_at_creation: false };
        Ok((device.create_buffer_from_hal::<Vulkan>(raw, &descriptor), start))
    }
}

/// Ends the mapping that [`map`] made, before the buffer is dropped.
pub fn unmap(device: &wgpu::Device, buffer: &wgpu::Buffer) {
    // SAFETY: the buffer is mapped, and its region, which held the pointer, is gone.
    unsafe {
        if let Some((device, buffer)) = device.as_hal::<Vulkan>().zip(buffer.as_hal::<Vulkan>()) {
            device.unmap_buffer(&buffer);
        }
    }
}

fn from_hal(error: hal::DeviceError) -> Error {
    let kind = match error {
        hal::DeviceError::OutOfMemory => ErrorKind::OutOfMemory,
        hal::DeviceError::Lost => ErrorKind::DeviceLost,
        hal::DeviceError::Unexpected => ErrorKind::Backend,
    };
    Error::new(kind, format!("Vulkan could not pin memory: {error}"))
}
