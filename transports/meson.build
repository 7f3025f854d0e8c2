# A transport sees the public headers, and nothing of the core.
transports = static_library(
  'transports',
  'builtin.c',
  'dma/attach.c',
  'dma/desk.c',
  'dma/dma.c',
  'dma/fetch.c',
  'dma/offer.c',
  'dma/share.c',
  'gpu/gpu.c',
  'nic/bus.c',
  'nic/bus_model.c',
  'nic/bus_sysfs.c',
  'nic/bus_vfio.c',
  'nic/cells.c',
  'nic/lease.c',
  'nic/nic.c',
  'nic/receive.c',
  'nic/send.c',
  'nic/session.c',
  'pci/pci.c',
  'pio/aperture.c',
  'pio/aperture_map.c',
  'pio/kernels.c',
  'pio/pio.c',
  'pio/ring.c',
  'pio/stores.c',
  include_directories: public_headers,
  dependencies: threads,
  gnu_symbol_visibility: 'hidden',
)

ucx_sources = files(
  'ucx/connect.c',
  'ucx/errand.c',
  'ucx/files.c',
  'ucx/hooks.c',
  'ucx/line.c',
  'ucx/log.c',
  'ucx/receive.c',
  'ucx/sockets.c',
  'ucx/ucx.c',
  'ucx/worker.c',
)
gpu_sources = files('gpu/copy.c', 'gpu/driver.c', 'gpu/gates.c', 'gpu/launch.c', 'gpu/memory.c', 'gpu/peers.c')
copy_kernel_source = files('gpu/copy_kernel.cu')
uct_loader_sources = files('uct_plugin/loader.c')
uct_sources = files(
  'uct_plugin/component.c',
  'uct_plugin/copies.c',
  'uct_plugin/endpoint.c',
  'uct_plugin/far.c',
  'uct_plugin/iface.c',
  'uct_plugin/near/inlet.c',
  'uct_plugin/near/outlet.c',
  'uct_plugin/near/path.c',
  'uct_plugin/near/wire.c',
)
