installed_libraries = get_option('prefix') / get_option('libdir')

cli = declare_dependency(
  link_with: static_library('cli', 'common/cli.c', dependencies: smi_internals),
  include_directories: '.',
  dependencies: smi_internals,
)

smirun = executable(
  'smirun',
  'launcher/bind.c',
  'launcher/fabric.c',
  'launcher/keeper.c',
  'launcher/main.c',
  'launcher/plan.c',
  'launcher/process.c',
  'launcher/relay.c',
  'launcher/worlds.c',
  dependencies: cli,
  install: true,
)
meson.override_find_program('smirun', smirun)
documented = [smirun]

if jansson.found()
  reporting = declare_dependency(
    link_with: static_library('reporting', 'common/cables.c', 'common/json.c', dependencies: [cli, jansson]),
    dependencies: [cli, jansson],
  )
  smi_info = executable(
    'smi-info',
    'info/choice.c',
    'info/main.c',
    'info/plugin.c',
    hwloc.found() ? ['common/places.c'] : [],
    objects: core.extract_objects('base/status.c'), # it starts the transports in its own copy
    dependencies: [smistream, reporting], # the modules lie beside the shared library
    install: true,
    install_rpath: installed_libraries,
  )
  blaming = files('top/blame.c')
  smi_top = executable('smi-top', blaming, 'top/main.c', 'top/paths.c', 'top/sample.c', 'top/table.c', dependencies: reporting, install: true)
  fabric = declare_dependency(
    link_with: static_library('fabric', 'fabric/counts.c', 'fabric/routes.c', 'fabric/topology.c', dependencies: reporting),
    dependencies: reporting,
  )
  smi_route = executable(
    'smi-route',
    'route/drawing.c',
    'route/grid.c',
    'route/listing.c',
    'route/main.c',
    dependencies: [fabric, libm],
    install: true,
  )
  model_sources = files('nic/host.c', 'nic/router.c', 'nic/slot.c')
  smi_nic = executable('smi-nic', 'nic/main.c', model_sources, dependencies: fabric, install: true)
  # The shared library comes first, so that it is what gets measured.
  measuring = declare_dependency(
    link_with: static_library(
      'measuring',
      'perf/floor.c',
      'perf/nic.c',
      'perf/payload.c',
      'perf/rounds.c',
      'perf/summary.c',
      'perf/with_smi.c',
      dependencies: [smistream, reporting],
      override_options: ['optimization=3'],
    ),
    dependencies: [smistream, reporting],
  )
  smi_perf = executable(
    'smi-perf',
    'perf/main.c',
    'perf/studies.c',
    mpi.found() ? 'perf/with_mpi.c' : 'perf/without_mpi.c',
    c_args: mpi.found() ? ['-DHAVE_MPI'] : [],
    dependencies: [smistream, measuring, mpi],
    override_options: ['optimization=3'],
    install: true,
    install_rpath: installed_libraries,
  )
  documented += [smi_info, smi_top, smi_route, smi_nic, smi_perf]
  if hwloc.found()
    grouping = files('common/places.c', 'ping/domains.c')
    documented += executable(
      'smi-ping',
      grouping,
      'ping/cores.c',
      'ping/crew.c',
      'ping/curves.c',
      'ping/files.c',
      'ping/gpu_rows.c',
      'ping/main.c',
      'ping/maps.c',
      'ping/memory.c',
      'ping/page.c',
      'ping/profile.c',
      'ping/survey.c',
      'ping/tables.c',
      'ping/text.c',
      'ping/trials.c',
      'ping/ways.c',
      dependencies: [smistream, measuring, libm],
      install: true,
      install_rpath: installed_libraries,
    )
  endif
endif

# The examples see the public headers alone.
example_parts = declare_dependency(
  link_with: static_library(
    'example-parts',
    'examples/example.c',
    'examples/grid.c',
    'examples/kmers.c',
    'examples/points.c',
    dependencies: smistream,
    override_options: ['optimization=3'],
  ),
  include_directories: 'examples',
  dependencies: [smistream, libm],
)
foreach name : ['gesummv', 'histogram', 'kmeans', 'pipeline', 'stencil']
  executable(
    'smi-' + name,
    'examples' / name + '.c',
    dependencies: example_parts,
    override_options: ['optimization=3'],
    install: true,
    install_rpath: installed_libraries,
  )
endforeach
example_headers = '-I' + meson.current_source_dir() / 'examples'
foreach name, source : has_kernels ? {'gpu-tasks': 'examples/gpu_tasks.cu', 'ping-gpu': 'ping/gpu.cu'} : {}
  executable(
    'smi-' + name,
    kernel_objects.process(source, extra_args: example_headers),
    dependencies: [example_parts, cuda_runtime],
    link_language: 'cpp',
    install: true,
    install_rpath: installed_libraries,
  )
endforeach

# The programs of docs/recipes.md, which are not installed.
if cmocka.found() and not meson.is_subproject()
  executable('readout', 'recipes/readout.c', dependencies: smistream)
  executable('analysis', 'recipes/analysis.c', dependencies: smistream)
  if mpi.found()
    executable('simulation', 'recipes/simulation.c', dependencies: [smistream, mpi])
  endif
  if add_languages('cpp', native: false, required: false)
    executable('client', 'recipes/client.cpp', cpp_args: '-Wold-style-cast', dependencies: [smistream, threads], override_options: ['cpp_std=c++11'])
  endif
endif
