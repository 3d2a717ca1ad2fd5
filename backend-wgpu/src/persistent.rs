//! Host buffers that stay mapped while the device copies to and from them, made with Vulkan's own calls.
//!
//! Their memory is ours and not wgpu's, which frees all buffers of a lost device while tensors still read them.

use std::ptr::NonNull;
use std::sync::Arc;

use ash::ext::external_memory_host;
use ash::vk;
use tensorferry_core::__private::pages_to_pin;
use tensorferry_core::backend::{ALIGNMENT, Span};
use tensorferry_core::{Error, ErrorKind, Result};
use wgpu::BufferUsages;
use wgpu::hal::api::Vulkan;
use wgpu::hal::vulkan;

const NVIDIA: u32 = 0x10de;
const HOST_ALLOCATION: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

pub fn is_possible(device: &wgpu::Device) -> bool {
    // SAFETY: nothing is done with the raw device.
    unsafe { device.as_hal::<Vulkan>() }.is_some()
}

/// A device that can pin pages of ours, which is ten times as fast as the driver's own allocation. Linux's other
/// drivers do not pin such pages for good, but check them on submissions.
pub fn open_importing(
    adapter: &wgpu::Adapter,
    descriptor: &wgpu::DeviceDescriptor<'_>,
) -> Option<(wgpu::Device, wgpu::Queue)> {
    let info = adapter.get_info();
    // SAFETY: the adapter has the extension and the descriptor's features, and gets its own device back.
    unsafe {
        let raw = adapter.as_hal::<Vulkan>().filter(|raw| {
            (info.vendor == NVIDIA || info.device_type == wgpu::DeviceType::Cpu)
                && raw.shared_instance().instance_api_version() >= vk::API_VERSION_1_1
                && raw.physical_device_capabilities().properties().api_version
                    >= vk::API_VERSION_1_1
                && raw.physical_device_capabilities().supports_extension(external_memory_host::NAME)
        })?;
        let opened = raw.open_with_callback(
            descriptor.required_features,
            &descriptor.required_limits,
            &descriptor.memory_hints,
            Some(Box::new(|it| it.extensions.push(external_memory_host::NAME))),
        );
        drop(raw);
        adapter.create_device_from_hal(opened.ok()?, descriptor).ok()
    }
}

/// A Vulkan buffer and its memory. It must be dropped before its device.
pub struct Mapping {
    device: ash::Device,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
    _pages: Option<Span>,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: wgpu and the region have both let go. Either handle may be null.
        unsafe {
            self.device.destroy_buffer(self.buffer, None);
            self.device.free_memory(self.memory, None);
        }
    }
}

/// A zeroed buffer of `size` bytes, which is not 0, and where the host sees it while the mapping lives.
pub fn map(device: &wgpu::Device, size: u64) -> Result<(wgpu::Buffer, NonNull<u8>, Arc<Mapping>)> {
    // SAFETY: wgpu gets an initialised buffer of its own device, with the usages that it is told of.
    unsafe {
        let raw =
            device.as_hal::<Vulkan>().ok_or_else(|| unsupported("the device is not Vulkan"))?;
        let can_import = raw.enabled_device_extensions().contains(&external_memory_host::NAME);
        let imported = can_import.then(|| import(&raw, size).ok()).flatten();
        let (mapping, start) = imported.map_or_else(|| allocate(&raw, size), Ok)?;
        drop(raw);
        let mapping = Arc::new(mapping);
        let kept = mapping.clone();
        let buffer =
            vulkan::Buffer::from_raw_externally_owned(mapping.buffer, Box::new(|| drop(kept)));
        let descriptor = wgpu::BufferDescriptor {
            label: Some("tensorferry pinned"),
            size,
            usage: BufferUsages::COPY_SRC | BufferUsages::COPY_DST | BufferUsages::STORAGE,
            mapped_at_creation: false,
        };
        Ok((device.create_buffer_from_hal::<Vulkan>(buffer, &descriptor), start, mapping))
    }
}

fn allocate(device: &vulkan::Device, size: u64) -> Result<(Mapping, NonNull<u8>)> {
    let mapping = bind(device, size, None)?;
    // SAFETY: the memory is new, visible to the host, and at least `size` bytes long.
    unsafe {
        let start = mapping.device.map_memory(mapping.memory, 0, size, vk::MemoryMapFlags::empty());
        let start = NonNull::new(start.map_err(failed)?.cast::<u8>());
        let start = start.filter(|it| it.align_offset(ALIGNMENT as usize) == 0);
        let start = start.ok_or_else(|| unsupported("the driver's host memory is not aligned"))?;
        start.write_bytes(0, size as usize);
        Ok((mapping, start))
    }
}

fn import(device: &vulkan::Device, size: u64) -> Result<(Mapping, NonNull<u8>)> {
    let instance = device.shared_instance().raw_instance();
    let (start, pages) = pages_to_pin(size)?;
    let mut limits = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
    let mut suited = vk::MemoryHostPointerPropertiesEXT::default();
    // SAFETY: the device has the extension, and is asked only of a pointer that is aligned for it.
    unsafe {
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut limits);
        instance.get_physical_device_properties2(device.raw_physical_device(), &mut all);
        if !(start.addr().get() as u64 | size)
            .is_multiple_of(limits.min_imported_host_pointer_alignment)
        {
            return Err(unsupported("the driver imports only larger pages"));
        }
        let extension = external_memory_host::Device::new(instance, device.raw_device());
        let ask = extension.fp().get_memory_host_pointer_properties_ext;
        let asked = ask(extension.device(), HOST_ALLOCATION, start.as_ptr().cast(), &mut suited);
        asked.result().map_err(failed)?;
    }
    Ok((bind(device, size, Some((start, pages, suited.memory_type_bits)))?, start))
}

/// A buffer on new memory, or on `pages` with their start and the memory types that suit them.
fn bind(
    device: &vulkan::Device,
    size: u64,
    pages: Option<(NonNull<u8>, Span, u32)>,
) -> Result<Mapping> {
    use vk::BufferUsageFlags as Usage;
    let raw = device.raw_device();
    let usage = Usage::TRANSFER_SRC | Usage::TRANSFER_DST | Usage::STORAGE_BUFFER;
    let mut buffer = vk::BufferCreateInfo::default().size(size).usage(usage);
    let mut memory = vk::MemoryAllocateInfo::default();
    let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_ALLOCATION);
    let mut pointer = vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST_ALLOCATION);
    let mut types = u32::MAX;
    if let Some((start, _, suited)) = pages {
        pointer.p_host_pointer = start.as_ptr().cast();
        buffer = buffer.push_next(&mut external);
        memory = memory.push_next(&mut pointer);
        types = suited;
    }
    let is_imported = pages.is_some();
    let mut mapping = Mapping {
        device: raw.clone(),
        buffer: vk::Buffer::null(),
        memory: vk::DeviceMemory::null(),
        _pages: pages.map(|(_, pages, _)| pages),
    };
    // SAFETY: the memory meets the buffer's requirements, and imported pages outlive it.
    unsafe {
        mapping.buffer = raw.create_buffer(&buffer, None).map_err(failed)?;
        let needs = raw.get_buffer_memory_requirements(mapping.buffer);
        let kind = host_type(device, types & needs.memory_type_bits);
        let kind = kind.filter(|_| !is_imported || needs.size == size);
        let kind =
            kind.ok_or_else(|| unsupported("the driver has no coherent host memory for it"))?;
        let memory = memory.allocation_size(needs.size).memory_type_index(kind);
        mapping.memory = raw.allocate_memory(&memory, None).map_err(failed)?;
        raw.bind_buffer_memory(mapping.buffer, mapping.memory, 0).map_err(failed)?;
    }
    Ok(mapping)
}

/// The best of the memory `types` that is coherent. Uncached memory is very slow for the host to read.
fn host_type(device: &vulkan::Device, types: u32) -> Option<u32> {
    use vk::MemoryPropertyFlags as Flags;
    let instance = device.shared_instance().raw_instance();
    // SAFETY: the device is only asked.
    let all =
        unsafe { instance.get_physical_device_memory_properties(device.raw_physical_device()) };
    let flags = |index: &u32| all.memory_types[*index as usize].property_flags;
    (0..all.memory_type_count)
        .filter(|it| {
            types >> it & 1 == 1 && flags(it).contains(Flags::HOST_VISIBLE | Flags::HOST_COHERENT)
        })
        .min_by_key(|it| {
            (!flags(it).contains(Flags::HOST_CACHED), flags(it).contains(Flags::DEVICE_LOCAL))
        })
}

fn unsupported(why: &str) -> Error {
    Error::new(ErrorKind::Unsupported, why)
}

fn failed(error: vk::Result) -> Error {
    let kind = match error {
        vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_TOO_MANY_OBJECTS => ErrorKind::OutOfMemory,
        vk::Result::ERROR_DEVICE_LOST => ErrorKind::DeviceLost,
        _ => ErrorKind::Backend,
    };
    Error::new(kind, format!("Vulkan could not pin memory: {error}"))
}
